# What each function does to a LazyTensor, by its name in R.

# These are one method of pykeops's LazyTensor.
TENSOR_METHODS <- c(
  "+" = "__add__", "-" = "__sub__", "*" = "__mul__", "/" = "__truediv__", "|" = "__or__", "unary-" = "__neg__",
  "==" = "__eq__", "!=" = "__ne__", "<" = "__lt__", "<=" = "__le__", ">" = "__gt__", ">=" = "__ge__",
  "%%" = "mod", Mod = "abs",
  same_names(
    "abs", "sign", "sqrt", "exp", "cos", "sin", "acos", "asin", "atan", "atan2", "square", "rsqrt", "relu", "step",
    "xlogx", "sinc", "sinxdivx", "clamp", "ifelse", "mod", "sqnorm2", "norm2", "normalize", "sqdist", "concat",
    "weightedsqnorm", "weightedsqdist", "matvecmult", "vecmatmult", "tensorprod", "divergence", "laplacian",
    "real2complex", "imag2complex", "exp1j"
  )
)

# `...` are operands, and `sizes` named whole numbers that follow them.
tensor_method <- function(method, x, ..., sizes = list()) {
  sizes <- Map(function(size, name) whole_number(size, paste0("`", name, "`")), sizes, names(sizes))
  operands <- unname(c(list(as_tensor(x)), lapply(list(...), tensor_operand), sizes))
  do.call(lazy_tensor, c(list(paste0(".", method)), operands))
}

to_complex <- function(x) if (is.ComplexLazyTensor(x)) x else real2complex(x)

TENSOR_FORMS <- list(
  "unary+" = function(x) x,
  "^" = function(x, y) {
    if (is_one_number(y) && !is_whole(y)) lazy_tensor(".power", x, one_number(y)) else tensor_method("power", x, y)
  },
  "%/%" = function(x, y) floor(x / y),
  inv = function(x) 1 / as_tensor(x),
  floor = function(x) from_formula("Floor(x)", list(x = x)),
  ceiling = function(x) -floor(-x),
  tan = function(x) sin(x) / cos(x),
  log = function(x, base = NULL) if (is.null(base)) tensor_method("log", x) else log(x) / log(base),
  log2 = function(x) log(x, 2),
  log10 = function(x) log(x, 10),
  round = function(x, digits = 0) tensor_method("round", x, sizes = list(digits = digits)),
  Re = function(z) lazy_tensor("getattr", to_complex(z), "real"),
  Im = function(z) lazy_tensor("getattr", to_complex(z), "imag"),
  Arg = function(z) tensor_method("angle", to_complex(z)),
  Conj = function(z) if (is.ComplexLazyTensor(z)) tensor_method("conj", z) else z
)

# A whole number on the left stays a constant too.
REFLECTED <- c("+" = "__radd__", "-" = "__rsub__", "*" = "__rmul__", "/" = "__rtruediv__")

# The function `name` on a list of operands, or NULL if a LazyTensor does not have it.
tensor_function <- function(name, operands) {
  if (name %in% names(TENSOR_FORMS)) {
    do.call(TENSOR_FORMS[[name]], operands)
  } else if (name %in% names(REFLECTED) && is_one_number(operands[[1]]) && is_whole(operands[[1]])) {
    tensor_method(REFLECTED[[name]], operands[[2]], operands[[1]])
  } else if (name %in% names(TENSOR_METHODS)) {
    do.call(tensor_method, c(list(TENSOR_METHODS[[name]]), unname(operands)))
  }
}

mod <- function(x, a, b = 0) apply_function("mod", x, a, b)

weightedsqnorm <- function(x, s) apply_function("weightedsqnorm", x, s)

weightedsqdist <- function(x, y, s) apply_function("weightedsqdist", x, y, s)

matvecmult <- function(m, v) apply_function("matvecmult", m, v)

vecmatmult <- function(v, m) apply_function("vecmatmult", v, m)

clampint <- function(x, a, b) tensor_method("clamp", x, sizes = list(a = a, b = b))

elem <- function(x, m) tensor_method("elem", x, sizes = list(m = m))

extract <- function(x, m, d) tensor_method("extract", x, sizes = list(m = m, d = d))

one_hot <- function(x, D) tensor_method("one_hot", x, sizes = list(D = D))

bspline <- function(knots, x, k = 0) tensor_method("bspline", knots, x, sizes = list(k = k))

extractT <- function(x, m, d) {
  text <- sprintf("ExtractT(x,%d,%d)", whole_number(m, "`m`", 0), whole_number(d, "The length", 1))
  x <- as_tensor(x)
  padded <- function(part) from_formula(text, list(x = part))
  if (is.ComplexLazyTensor(x)) padded(Re(x)) + imag2complex(padded(Im(x))) else padded(x)
}

elemT <- function(x, m, n) {
  x <- as_tensor(x)
  if (get_inner_dim(x) != 1) fail("value", "elemT() takes one number, not ", get_inner_dim(x), ". Use extractT().")
  extractT(x, m, n)
}

with_shapes <- function(method, x, y, ...) {
  shapes <- lapply(list(...), function(shape) lapply(shape, whole_number, "An extent or an axis", 0))
  do.call(lazy_tensor, c(list(method, as_tensor(x), as_tensor(y)), shapes))
}

keops_kron <- function(x, y, dim_x, dim_y) with_shapes(".keops_kron", x, y, dim_x, dim_y)

keops_tensordot <- function(x, y, dim_x, dim_y, axes_x, axes_y) {
  with_shapes(".keops_tensordot", x, y, dim_x, dim_y, axes_x, axes_y)
}

# An operation by its name in formula strings. `numbers` are whole ones, of which NA is left out.
named_operation <- function(opstr, operands, numbers = list()) {
  names(operands) <- paste0("x", seq_along(operands))
  numbers <- lapply(Filter(Negate(is_absent), numbers), whole_number, "An optional argument")
  from_formula(paste0(opstr, "(", toString(c(names(operands), numbers)), ")"), lapply(operands, as_tensor))
}

unaryop.LazyTensor <- function(x, opstr, opt_arg = NA, opt_arg2 = NA, ...) {
  named_operation(opstr, list(x), list(opt_arg, opt_arg2))
}

binaryop.LazyTensor <- function(x, y, opstr, is_operator = FALSE, ...) {
  if (is_operator) apply_function(opstr, as_tensor(x), y) else named_operation(opstr, list(x, y))
}

ternaryop.LazyTensor <- function(x, y, z, opstr, ...) named_operation(opstr, list(x, y, z))
