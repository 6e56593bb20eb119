# A LazyArray as a matrix: products, solves and spectra. With two further axes, each pair holds a matrix instead.

is_operator <- function(x) inherits(x, "LazyOperator")

need_matrix <- function(x, name) {
  if (!is_operator(x)) need_array(x, name)
  if (rank_of(x) != 2) {
    fail("value", name, "() takes one number for each pair, not an array of ", shown_dim(dim(x)), ".")
  }
}

need_conformable <- function(x, y, inner, other_inner) {
  if (inner != other_inner) {
    fail("value", "Cannot multiply ", shown_dim(dim(x)), " by ", shown_dim(dim(y)), ": the inner extents differ.")
  }
}

array_product <- function(x, y) {
  if (is_lazy(x) && rank_of(x) > 2 || is_lazy(y) && rank_of(y) > 2) return(pairwise_product(x, y))
  if (!is_lazy(y)) {
    # R takes a vector for a row where only that conforms.
    y <- if (is.null(dim(y)) && ncol(x) == 1) t(plain_matrix(y, "A factor")) else plain_matrix(y, "A factor")
  } else if (!is_lazy(x)) {
    x <- if (is.null(dim(x)) && nrow(y) != 1) t(plain_matrix(x, "A factor")) else plain_matrix(x, "A factor")
  }
  need_conformable(x, y, ncol(x), nrow(y))
  labels <- list(rownames(x), colnames(y))
  if (!is_lazy(y)) return(labelled(times_plain(x, y), labels))
  if (!is_lazy(x)) return(labelled(t(times_plain(t(y), t(x))), labels))
  lazy_array("operator.matmul", as_arithmetic(x), as_arithmetic(y), labels = labels)
}

times_plain <- function(x, plain) compute_on_device(".matmul", as_arithmetic(x), held(plain))

# Each pair's vector or matrix times a plain one on the right, or its matrix times its own vector or matrix.
pairwise_product <- function(x, y) {
  if (!is.LazyArray(x) || rank_of(x) < 3 || is_lazy(y) && (rank_of(x) != 4 || !rank_of(y) %in% 3:4)) {
    fail(
      "value", "%*% takes one number for each pair, or else a vector or matrix for each pair on its left. ",
      "Sum over the value first, as with rowSums(x, dims = 2)."
    )
  }
  factor <- if (is_lazy(y)) with_rank(as_arithmetic(y), 4) else plain_matrix(y, "A factor")
  need_conformable(x, factor, rev(dim(x))[[1]], rev(dim(factor))[[2]])
  product <- lazy_array("operator.matmul", as_arithmetic(x), if (is_lazy(y)) factor else held(factor))
  is_vector <- if (is_lazy(y)) rank_of(y) == 3 else is.null(dim(y))
  if (is_vector) lazy_array("kf.squeeze", product, -1L) else product
}

OPERATOR_ARITHMETIC <- c("+" = "add", "-" = "sub", "*" = "mul", "/" = "truediv")

# Sums of matrices, and multiples. NULL for anything else.
operator_function <- function(name, operands) {
  if (name == "unary-") return(operands[[1]] * -1)
  is_scalar <- vapply(operands, is_one_number, NA)
  is_allowed <- switch(name, "+" = , "-" = !any(is_scalar), "*" = any(is_scalar), "/" = is_scalar[[2]], FALSE)
  if (!is_allowed) return(NULL)
  labels <- dimnames(Find(is_operator, operands))
  operands <- lapply(operands, function(x) {
    if (is_lazy(x)) as_arithmetic(x) else if (is_one_number(x)) one_number(x) else held(plain_matrix(x, "An operand"))
  })
  lazy_array(paste0("operator.", OPERATOR_ARITHMETIC[[name]]), operands[[1]], operands[[2]], labels = labels)
}

number_or_vector <- function(x, what) if (is_one_number(x)) one_number(x) else held(plain_array(x, what) + 0)

solve.kernfold_lazy <- function(a, b, shift = 0, method = "cg", rtol = NULL, atol = 0, maxiter = NULL, x0 = NULL,
                                precond = "auto", info = FALSE, ...) {
  refuse_extra(...)
  if (rank_of(a) == 4) return(pairwise_solve(a, if (!missing(b)) b))
  need_matrix(a, "solve")
  if (missing(b)) fail("value", "The inverse of a lazy matrix is not formed. Give the right-hand side `b`.")
  rhs <- plain_matrix(b, "`b`")
  found <- compute_on_device(
    "kf.linalg.solve", as_arithmetic(a), held(rhs), number_or_vector(shift, "`shift`"), method,
    rtol = rtol, atol = atol, return_info = TRUE,
    maxiter = if (!is.null(maxiter)) whole_number(maxiter, "`maxiter`", 0),
    x0 = if (!is.null(x0)) held(plain_matrix(x0, "`x0`")),
    precond = if (identical(precond, "auto")) precond else whole_number(precond, "`precond`", 0)
  )
  labels <- list(colnames(a), colnames(rhs))
  x <- if (rank_of(b) < 2) labelled(as.vector(found[[1]]), labels) else labelled(found[[1]], labels)
  if (info) c(list(x = x), lapply(found[[2]], as.vector)) else x
}

pairwise_solve <- function(a, b) {
  if (is.null(b)) return(lazy_array("kf.inv", a))
  lazy_array("kf.solve", a, if (is_lazy(b)) as_arithmetic(b) else parameter(b))
}

pairwise_factor <- function(name, x) {
  if (rank_of(x) != 4) {
    fail("value", name, "() takes a matrix for each pair, not an array of ", shown_dim(dim(x)), ". See logdet().")
  }
  lazy_array(paste0("kf.", name), as_arithmetic(x))
}

chol.LazyArray <- function(x, ...) {
  refuse_extra(...)
  # R reads and gives the upper triangle.
  mirrored <- function(x) if (rank_of(x) == 4) aperm(x, c(1, 2, 4, 3)) else x
  mirrored(pairwise_factor("cholesky", mirrored(x)))
}

logdet <- function(x, shift = 0, probes = 32, seed = 0) {
  if (is.LazyArray(x) && rank_of(x) == 4) return(pairwise_factor("logdet", x))
  need_matrix(x, "logdet")
  compute_on_device(
    "kf.linalg.logdet", as_arithmetic(x), number_or_vector(shift, "`shift`"),
    probes = whole_number(probes, "`probes`", 1), seed = whole_number(seed, "`seed`", 0)
  )
}

eigsh <- function(x, k, which = "largest") {
  need_matrix(x, "eigsh")
  found <- compute_on_device("kf.linalg.eigsh", as_arithmetic(x), whole_number(k, "`k`", 1), which = which)
  list(values = as.vector(found[[1]]), vectors = found[[2]])
}
