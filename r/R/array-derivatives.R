# Derivatives of the formula of one pair. They stay lazy.

differentiate <- function(name, f, var, ...) {
  need_array(f, name)
  if (!is.LazyArray(var)) {
    fail("type", "`var` must be a LazyArray in the formula: from rows(), cols() or parameter(), or built from those.")
  }
  derivative <- lazy_array(paste0("kf.", name), f, var, ...)
  value_labels <- switch(name,
    grad = , vjp = labels_of(var)[-(1:2)],
    jacobian = c(labels_of(f)[-(1:2)], labels_of(var)[-(1:2)]),
    labels_of(f)[-(1:2)]
  )
  labels <- c(joint_labels(list(f), dim(derivative)[1:2]), value_labels)[seq_len(rank_of(derivative))]
  if (any(lengths(labels))) derivative$labels <- labels
  derivative
}

# A plain direction is the same for all pairs.
direction_of <- function(x) as_arithmetic(if (is_lazy(x)) x else parameter(x))

grad <- function(f, ...) UseMethod("grad")

grad.LazyArray <- function(f, var, ...) {
  refuse_extra(...)
  if (rank_of(f) > 2) {
    fail("value", "grad() takes one number for each pair, not an array of ", shown_dim(dim(f)), ". Use jacobian().")
  }
  differentiate("grad", f, var)
}

grad.default <- function(f, ...) fail("type", "grad() takes a LazyArray or a LazyTensor, not ", shown_value(f), ".")

jacobian <- function(f, var) differentiate("jacobian", f, var)

jvp <- function(f, var, direction) differentiate("jvp", f, var, direction_of(direction))

vjp <- function(f, var, direction) differentiate("vjp", f, var, direction_of(direction))
