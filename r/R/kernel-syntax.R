# The strings of keops_kernel(). Only the declarations and the outer reduction are read here; Python parses the rest.

KINDS_OF_VARIABLE <- c(Vi = "i", Vj = "j", Pm = NA)

without_spaces <- function(text) gsub("[[:space:]]", "", text)

groups <- function(pattern, text) regmatches(text, regexec(pattern, text, perl = TRUE))[[1]][-1]

# The `name`, `index`, inner `dim` and `position` from 1 that a text such as "x = Vi(3)" declares.
parse_declaration <- function(text, position) {
  parts <- groups("^(?:([^=]+)=)?(Vi|Vj|Pm|Var)\\((\\d{1,9}(?:,\\d{1,9})*)\\)$", without_spaces(text))
  numbers <- as.integer(unlist(strsplit(parts[3], ",")))
  is_var <- identical(parts[2], "Var")
  if (!length(parts) || (if (is_var) length(numbers) != 3 || numbers[[3]] > 2 else length(numbers) > 2)) {
    fail("value", "Cannot read the argument ", deparse(text), '. Write it as "x=Vi(3)", "y=Vj(1,3)" or "s=Pm(1)".')
  }
  index <- KINDS_OF_VARIABLE[[if (is_var) numbers[[3]] + 1 else parts[[2]]]]
  if (length(numbers) > 1) position <- numbers[[1]] + 1L
  name <- if (nzchar(parts[[1]])) parts[[1]] else paste0("Var", position - 1, "_", index)
  list(name = name, index = index, dim = numbers[[min(2, length(numbers))]], position = position)
}

# The `formula` with a name for each variable, and the `variables`, among them those that it declares in place.
parse_variables <- function(formula, args) {
  variables <- unname(Map(parse_declaration, args, seq_along(args)))
  for (text in unique(regmatches(formula, gregexpr("\\b(Vi|Vj|Pm|Var)\\(\\d+(,\\d+)+\\)", formula))[[1]])) {
    variable <- parse_declaration(text, NA)
    known <- Find(function(other) identical(other[-1], variable[-1]), variables)
    if (is.null(known)) variables <- c(variables, list(variable))
    formula <- gsub(text, (if (is.null(known)) variable else known)$name, formula, fixed = TRUE)
  }
  names(variables) <- vapply(variables, `[[`, "", "name")
  positions <- vapply(variables, `[[`, 0L, "position")
  if (anyDuplicated(names(variables)) || !setequal(positions, seq_along(unique(positions)))) {
    fail("value", "The arguments need different names, and positions that run from 0 without a gap.")
  }
  list(formula = formula, variables = variables)
}

# The `name` and `args` of a text that is one call, or else NULL.
split_call_text <- function(text) {
  parts <- groups("^(\\w+)\\((.*)\\)$", text)
  if (!length(parts)) return(NULL)
  signs <- strsplit(parts[[2]], "")[[1]]
  depth <- cumsum((signs %in% c("(", "[")) - (signs %in% c(")", "]")))
  if (any(depth < 0)) return(NULL)
  commas <- which(signs == "," & depth == 0)
  list(name = parts[[1]], args = substring(parts[[2]], c(1, commas + 1), c(commas - 1, length(signs))))
}

# The function from named LazyTensors to the job of a reduction, or of a gradient of one.
parse_job <- function(text) {
  call <- split_call_text(text)
  args <- call$args
  if (identical(call$name, "Grad") && length(args) == 3) {
    inner <- parse_job(args[[1]])
    return(function(tensors) {
      variable <- tensors[[one_of(args[[2]], "The variable of Grad", names(tensors))]]
      gradient_job(inner(tensors), variable, from_formula(args[[3]], tensors))
    })
  }
  # KeOps writes a weight after the axis, and RKeOps before it.
  axis_at <- max(0, intersect(which(args %in% c("0", "1")), 2:3))
  if (is.null(call) || !endsWith(call$name, "_Reduction") || !axis_at || length(args) > 3) {
    fail(
      "value", "Cannot read ", deparse(text), ' as a reduction. Write it as "Sum_Reduction(f, 1)", ',
      "where the last number is the index that is reduced: 0 for i or 1 for j."
    )
  }
  reduction <- sub("_Reduction$", "", call$name)
  option <- args[-c(1, axis_at)]
  function(tensors) {
    value <- if (length(option)) {
      if (takes_k(reduction)) suppressWarnings(as.numeric(option)) else from_formula(option, tensors)
    }
    new_job(reduction, from_formula(args[[1]], tensors), c("0" = "i", "1" = "j")[[args[[axis_at]]]], value)
  }
}
