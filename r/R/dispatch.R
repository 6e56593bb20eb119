# R's generics and the package's functions, sent by name to the table of a LazyArray or of a LazyTensor.
# Both have one method for each generic, since R cannot choose between two.

apply_function <- function(name, ...) {
  operands <- list(...)
  kinds <- c("LazyOperator", "LazyArray", "LazyTensor")
  kinds <- kinds[kinds %in% unlist(lapply(operands, oldClass))]
  if (length(kinds) > 1 && "LazyTensor" %in% kinds) refuse_mixture()
  # As in RKeOps, plain values alone give a LazyTensor.
  kind <- c(kinds, "LazyTensor")[[1]]
  table <- switch(kind, LazyArray = array_function, LazyOperator = operator_function, LazyTensor = tensor_function)
  result <- table(name, operands)
  if (is.null(result) && !length(kinds)) need_array(operands[[1]], name)
  if (is.null(result)) refuse_function(name, kind)
  result
}

refuse_function <- function(name, kind) {
  fail("type", "`", sub("unary", "", name), "` is not available for a ", kind, ". See ?", kind, " for what is.")
}

refuse_mixture <- function() {
  fail("type", "Cannot combine a LazyTensor with a LazyArray. Use Vi() and Vj(), or else rows() and cols().")
}

Ops.kernfold_lazy <- function(e1, e2) {
  if (!missing(e2)) return(apply_function(.Generic, e1, e2))
  apply_function(if (.Generic == "!") "!" else paste0("unary", .Generic), e1)
}

# Against the methods of a data frame, a factor or a date.
chooseOpsMethod.kernfold_lazy <- function(x, y, mx, my, cl, reverse) TRUE

Math.kernfold_lazy <- function(x, ...) apply_function(.Generic, x, ...)

Complex.kernfold_lazy <- function(z) apply_function(.Generic, z)

Summary.kernfold_lazy <- function(..., index = NULL, na.rm = FALSE) {
  operands <- list(...)
  if (is_operator(operands[[1]])) refuse_function(.Generic, "LazyOperator")
  summarise <- if (is.LazyTensor(operands[[1]])) summarise_tensor else summarise_array
  summarise(.Generic, operands, index, na.rm)
}

`%*%.kernfold_lazy` <- function(x, y) {
  if (!is.LazyTensor(x) && !is.LazyTensor(y)) array_product(x, y) else tensor_product(x, y)
}

crossprod.kernfold_lazy <- function(x, y = NULL, ...) t(x) %*% (if (is.null(y)) x else y)

tcrossprod.kernfold_lazy <- function(x, y = NULL, ...) x %*% t(if (is.null(y)) x else y)

unary <- function(name) {
  force(name)
  function(x) apply_function(name, x)
}

binary <- function(name) {
  force(name)
  function(x, y) apply_function(name, x, y)
}

for (name in c("is.na", "is.nan", "is.finite", "is.infinite")) assign(paste0(name, ".kernfold_lazy"), unary(name))

for (name in c(
  "square", "rsqrt", "inv", "relu", "xlogx", "sinc", "sinxdivx", "sigmoid", "softplus", "erf", "erfc",
  "sqnorm2", "norm2", "normalize", "real2complex", "imag2complex", "exp1j"
)) assign(name, unary(name))

for (name in c("sqdist", "concat", "xlogy", "tensorprod")) assign(name, binary(name))

rm(name)

clamp <- function(x, a, b) apply_function("clamp", x, a, b)

matern <- function(x, nu) apply_function("matern", x, nu)

divergence <- function(f, var) apply_function("divergence", f, var)

laplacian <- function(f, var) apply_function("laplacian", f, var)

logsumexp <- function(x, index = NULL, weight = NULL) {
  if (is.LazyArray(x)) array_logsumexp(x, index, weight) else logsumexp_reduction(x, index, weight)
}

position_of <- function(extreme) {
  force(extreme)
  function(x, index = NULL) {
    if (is.LazyArray(x)) array_position(extreme, x, index) else fold_tensor(paste0("arg", extreme), x, index)
  }
}

argmin <- position_of("min")

argmax <- position_of("max")
