# Functions of base R and stats that are not generic. On ordinary values each calls the function that it hides.

# That may be the version of a package attached earlier, such as Matrix.
hidden <- function(name) {
  at <- match("package:kernfold", search())
  get(name, if (is.na(at)) asNamespace("stats") else pos.to.env(at + 1), mode = "function")
}

margin_reduction <- function(name, reduction, keeps_first) {
  function(x, na.rm = FALSE, dims = 1, ...) {
    if (!is_lazy(x)) return(hidden(name)(x, na.rm = na.rm, dims = dims, ...))
    need_array(x, name)
    refuse_extra(...)
    reduce_margin(reduction, keeps_first, x, na.rm, dims)
  }
}

rowSums <- margin_reduction("rowSums", "sum", TRUE)

colSums <- margin_reduction("colSums", "sum", FALSE)

rowMeans <- margin_reduction("rowMeans", "mean", TRUE)

colMeans <- margin_reduction("colMeans", "mean", FALSE)

parallel_extreme <- function(name) {
  function(..., na.rm = FALSE) {
    operands <- list(...)
    is_formula <- vapply(operands, is_lazy, NA)
    if (!any(is_formula)) return(hidden(name)(..., na.rm = na.rm))
    Reduce(x = operands[order(!is_formula)], function(x, y) {
      best <- apply_function(name, x, y)
      if (na.rm) ifelse(is.na(best), ifelse(is.na(x), y, x), best) else best
    })
  }
}

pmin <- parallel_extreme("pmin")

pmax <- parallel_extreme("pmax")

ifelse <- function(test, yes, no) {
  if (is_lazy(test)) apply_function("ifelse", test, yes, no) else hidden("ifelse")(test, yes, no)
}

atan2 <- function(y, x) if (is_lazy(y) || is_lazy(x)) apply_function("atan2", y, x) else hidden("atan2")(y, x)

diag <- function(x, ...) {
  if (missing(x)) hidden("diag")(...) else if (is_lazy(x)) array_diagonal(x, ...) else hidden("diag")(x, ...)
}

det <- function(x, ...) if (is_lazy(x)) pairwise_factor("det", x) else hidden("det")(x, ...)

step <- function(object, ...) {
  if (is_lazy(object)) return(apply_function("step", object))
  # stats::step() refits its models in the frame of its caller.
  do.call(hidden("step"), list(object, ...), quote = TRUE, envir = parent.frame())
}
