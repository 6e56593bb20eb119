# RKeOps's LazyTensor, over that of kernfold.keops. Each pair has a flat vector, whose length is the inner dimension.

is.LazyTensor <- function(x) inherits(x, "LazyTensor")

is.ComplexLazyTensor <- function(x) inherits(x, "ComplexLazyTensor")

lazy_tensor <- function(name, ...) {
  node <- new_node(name, ...)
  classes <- c(if (node$kind == "complex") "ComplexLazyTensor", "LazyTensor", "kernfold_lazy")
  structure(node, class = c(classes, class(node)))
}

is_absent <- function(index) is.null(index) || is.atomic(index) && length(index) == 1 && is.na(index)

# 0 for i and 1 for j, as in KeOps.
keops_axis <- function(index) match(one_of(index, "`index`", c("i", "j")), c("i", "j")) - 1L

# `index` is NA for a parameter. `hold` makes the node of the array.
tensor_variable <- function(x, index, is_complex = FALSE, hold = held) {
  data <- plain_matrix(x, "The data of a LazyTensor")
  if (is_absent(index)) {
    if (min(dim(data)) > 1) fail("value", 'A matrix needs index = "i" or "j". Use Vi() or Vj().')
    data <- array(data)
  }
  axis <- if (!is_absent(index)) keops_axis(index)
  variable <- lazy_tensor("LazyTensor", hold(data), axis = axis, is_complex = isTRUE(is_complex))
  variable$index <- if (is.null(axis)) NA else index
  variable
}

LazyTensor <- function(x, index = NA, is_complex = FALSE) {
  tensor_variable(x, index, is_complex, function(data) held_once(data, x))
}

Vi <- function(x, is_complex = FALSE) LazyTensor(x, "i", is_complex)

Vj <- function(x, is_complex = FALSE) LazyTensor(x, "j", is_complex)

Pm <- function(x, is_complex = FALSE) LazyTensor(x, NA, is_complex)

as_tensor <- function(x) {
  if (is.LazyTensor(x)) x else if (is_lazy(x)) refuse_mixture() else tensor_variable(x, NA)
}

# As in RKeOps, a whole number is a constant, and any other value is a parameter.
tensor_operand <- function(x) if (is_one_number(x) && is_whole(x)) as.integer(x) else as_tensor(x)

need_tensor <- function(x, name) {
  if (!is.LazyTensor(x)) fail("type", name, "() takes a LazyTensor, as from Vi() and Vj(), not ", shown_value(x), ".")
}

# The LazyTensor of a formula string in the named `tensors`.
from_formula <- function(text, tensors) lazy_tensor("from_formula", text, as.list(names(tensors)), unname(tensors))

is_variable <- function(x) !is.null(x[["index"]])

variable_key <- function(variable) {
  array <- variable[["inputs"]][[1]]
  paste(if (is.null(array$key)) rlang::obj_address(array) else array$key, variable[["index"]])
}

# In the order in which they first appear.
variables_of <- function(x) {
  found <- Filter(is_variable, nodes_under(list(x)))
  found[!duplicated(vapply(found, variable_key, ""))]
}

get_inner_dim <- function(x) {
  need_tensor(x, "get_inner_dim")
  dim(x)[[3]]
}

`$.LazyTensor` <- function(x, name) {
  switch(name,
    formula = compute("getattr", x, "formula"),
    dimres = get_inner_dim(x),
    data = lapply(variables_of(x), function(variable) variable[["inputs"]][[1]][["args"]][[1]]),
    fail("value", "A LazyTensor has $formula, $dimres and $data, not $", name, ".")
  )
}

is.LazyVector <- function(x) {
  need_tensor(x, "is.LazyVector")
  all(vapply(variables_of(x), function(variable) is.na(variable[["index"]]), NA))
}

is.LazyMatrix <- function(x) !is.LazyVector(x)

is_scalar_parameter <- function(x) is.LazyVector(x) && get_inner_dim(x) == 1

is.LazyParameter <- function(x) is_scalar_parameter(x) && !is.ComplexLazyTensor(x)

is.ComplexLazyParameter <- function(x) is_scalar_parameter(x) && is.ComplexLazyTensor(x)
