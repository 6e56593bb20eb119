# What each function does to a LazyArray, by its name in R.

same_names <- function(...) stats::setNames(c(...), c(...))

# These are one function of kernfold on doubles.
ARRAY_ARITHMETIC <- c(
  "+" = "add", "-" = "subtract", "*" = "multiply", "/" = "divide", "^" = "pow", "%%" = "remainder",
  "%/%" = "floor_divide", ceiling = "ceil", clamp = "clip", inv = "reciprocal", pmin = "minimum", pmax = "maximum",
  Re = "real", Im = "imag", Mod = "abs", Arg = "angle", Conj = "conj",
  is.na = "isnan", is.nan = "isnan", is.finite = "isfinite", is.infinite = "isinf",
  same_names(
    "abs", "sign", "sqrt", "floor", "trunc", "exp", "expm1", "log1p", "log2", "log10", "lgamma",
    "cos", "sin", "tan", "acos", "asin", "atan", "atan2", "cosh", "sinh", "tanh", "acosh", "asinh", "atanh",
    "square", "rsqrt", "relu", "sinc", "sigmoid", "softplus", "erf", "erfc", "xlogy"
  )
)

# These take logicals and integers as they are.
ARRAY_LOGIC <- c(
  "==" = "equal", "!=" = "not_equal", "<" = "less", "<=" = "less_equal", ">" = "greater", ">=" = "greater_equal",
  "&" = "logical_and", "|" = "logical_or", "!" = "logical_not"
)

# The sum over the value of a pair, which may be one number already.
value_sum <- function(x) if (rank_of(x) == 2) x else reduce_array("sum", x, "value")

ARRAY_FORMS <- list(
  "unary+" = function(x) as_arithmetic(x),
  "unary-" = function(x) elementwise("negative", list(x)),
  log = function(x, base = NULL) if (is.null(base)) elementwise("log", list(x)) else log(x) / log(base),
  round = function(x, digits = 0) elementwise("round", list(x), decimals = whole_number(digits, "`digits`")),
  signif = function(x, digits = 6) {
    unit <- 10^(floor(log10(abs(x))) + 1 - max(1, whole_number(digits, "`digits`")))
    ifelse(x == 0 | is.infinite(x), x, round(x / unit) * unit)
  },
  # The remainders are exact, so these are exact where R's are.
  sinpi = function(x) ifelse(x %% 1 == 0, 0, sin(pi * (x - 2 * round(x / 2)))),
  cospi = function(x) ifelse(x %% 1 == 0.5, 0, cos(pi * (x - 2 * round(x / 2)))),
  tanpi = function(x) ifelse(x %% 1 == 0.5, NaN, sinpi(x) / cospi(x)),
  gamma = function(x) exp(lgamma(x)) * ifelse(x > 0, 1, ifelse(x %% 1 == 0, NaN, sign(sinpi(x)))),
  ifelse = function(test, yes, no) {
    elementwise("where", list(if (test[["kind"]] == "logical") test else test != 0, yes, no), identity)
  },
  xlogx = function(x) xlogy(x, x),
  matern = function(x, nu) elementwise("matern", list(x), nu = one_of(nu, "`nu`", c(0.5, 1.5, 2.5))),
  sqnorm2 = function(x) value_sum(if (x[["kind"]] == "complex") Re(x)^2 + Im(x)^2 else x^2),
  norm2 = function(x) sqrt(sqnorm2(x)),
  normalize = function(x) x / norm2(x),
  sqdist = function(x, y) sqnorm2(x - y),
  concat = function(x, y) {
    parts <- lapply(fitted_operands(list(x, y)), function(part) if (is_lazy(part)) part else parameter(part))
    rank <- max(3, vapply(parts, rank_of, 0L))
    labels <- c(joint_labels(parts, joint_dim(parts, 2)), vector("list", rank - 2))
    lazy_array("kf.concat", lapply(parts, with_rank, rank), axis = 2L, labels = labels)
  },
  divergence = function(f, var) differentiate("divergence", f, var),
  laplacian = function(f, var) differentiate("laplacian", f, var)
)

# The function `name` on a list of operands, or NULL if a LazyArray does not have it.
array_function <- function(name, operands) {
  if (name %in% names(ARRAY_FORMS)) {
    do.call(ARRAY_FORMS[[name]], operands)
  } else if (name %in% names(ARRAY_LOGIC)) {
    elementwise(ARRAY_LOGIC[[name]], operands, identity)
  } else if (name %in% names(ARRAY_ARITHMETIC)) {
    elementwise(ARRAY_ARITHMETIC[[name]], operands)
  }
}
