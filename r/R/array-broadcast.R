# Operands of a LazyArray. Axes line up from the left, as R recycles, and one of extent 1 repeats.

padded_dim <- function(x, rank) c(dim(x), rep(1L, rank - rank_of(x)))

with_rank <- function(x, rank) {
  while (rank_of(x) < rank) x <- lazy_array("kf.expand_dims", x, -1L, labels = labels_of(x, rank_of(x) + 1))
  x
}

is_discrete <- function(x) is.LazyArray(x) && x[["kind"]] %in% c("logical", "integer")

# R does arithmetic on logicals and integers as on doubles. NumPy does not.
as_arithmetic <- function(x) {
  if (is_discrete(x)) lazy_array("as_float", x, labels = dimnames(x)) else x
}

# Of the first `rank` axes.
joint_dim <- function(arrays, rank) {
  extents <- vapply(arrays, function(x) padded_dim(x, max(rank, rank_of(x)))[seq_len(rank)], integer(rank))
  vapply(seq_len(rank), function(axis) {
    long <- extents[axis, extents[axis, ] != 1]
    if (any(long != long[1])) {
      shapes <- paste(vapply(arrays, function(x) shown_dim(dim(x)), ""), collapse = " and ")
      fail("value", "Cannot combine arrays of ", shapes, ": along axis ", axis, " the extents must match or be 1.")
    }
    c(long, 1L)[[1]]
  }, 0L)
}

# Along each axis, the first names that cover it.
joint_labels <- function(arrays, extents) {
  lapply(seq_along(extents), function(axis) {
    for (x in arrays) {
      found <- labels_of(x, length(extents))[[axis]]
      if (length(found) == extents[[axis]]) return(found)
    }
  })
}

# A plain operand may not add rows or columns: that is nearly always a point set without its rows() or cols().
fitted_operand <- function(x, pair_dim) {
  if (is_lazy(x)) fail("type", "Cannot combine a LazyArray with a ", class(x)[[1]], " element by element.")
  if (is_one_number(x)) return(one_number(x))
  data <- plain_array(x, "An operand")
  extents <- padded_dim(data, max(2, rank_of(data)))[1:2]
  if (any(extents != 1 & extents != pair_dim)) {
    fail(
      "value", "Cannot combine ", shown_dim(pair_dim), " pairs with a plain operand of ", shown_dim(dim(data)), ". ",
      "A vector has one value for each row. Otherwise wrap it in rows(), cols(), parameter() or as_lazy()."
    )
  }
  as_lazy(if (rank_of(data) == 1) unname(data) else data)
}

# Each operand as a number or a LazyArray.
fitted_operands <- function(operands) {
  is_array <- vapply(operands, is.LazyArray, NA)
  pair_dim <- joint_dim(operands[is_array], 2)
  operands[!is_array] <- lapply(operands[!is_array], fitted_operand, pair_dim)
  unname(operands)
}

# The `operands`, now of one rank, and the `labels` of their result.
aligned <- function(operands) {
  operands <- fitted_operands(operands)
  is_array <- vapply(operands, is.LazyArray, NA)
  extents <- joint_dim(operands[is_array], max(vapply(operands[is_array], rank_of, 0L)))
  operands[is_array] <- lapply(operands[is_array], with_rank, length(extents))
  list(operands = operands, labels = joint_labels(operands[is_array], extents))
}

# kf.`name` on the operands, after `convert`.
elementwise <- function(name, operands, convert = as_arithmetic, ...) {
  joint <- aligned(operands)
  do.call(lazy_array, c(list(paste0("kf.", name)), lapply(joint$operands, convert), list(..., labels = joint$labels)))
}
