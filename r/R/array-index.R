# Subscripts of a LazyArray. R itself resolves each into positions, so negative, logical and named ones work as usual.

positions <- function(subscript, extent, labels, axis) {
  if (is_lazy(subscript)) fail("type", "A subscript cannot be lazy. To choose by a condition, use ifelse().")
  if (is.character(subscript)) subscript <- match(subscript, labels)
  found <- tryCatch(seq_len(extent)[subscript], error = function(error) fail("index", conditionMessage(error)))
  if (anyNA(found) || is.logical(subscript) && length(subscript) > extent) {
    fail("index", "A subscript is NA or out of bounds: ", axis, " has the extent ", shown_dim(extent), ".")
  }
  found
}

from_zero <- function(found) array(as.integer(found) - 1L)

`[.LazyArray` <- function(x, ..., drop = TRUE) {
  subscripts <- unname(rlang::dots_list(..., .ignore_empty = "none", .preserve_empty = TRUE))
  is_given <- !vapply(subscripts, rlang::is_missing, NA)
  if (!any(is_given) && length(subscripts) <= 1) return(x)
  if (length(subscripts) == 1) return(listed_entries(x, subscripts[[1]]))
  if (length(subscripts) != rank_of(x)) {
    fail("index", "An array of ", shown_dim(dim(x)), " takes ", rank_of(x), " subscripts, or one.")
  }
  for (axis in which(is_given)) {
    labels <- labels_of(x)
    found <- positions(subscripts[[axis]], dim(x)[[axis]], labels[[axis]], paste("axis", axis))
    labels[axis] <- list(labels[[axis]][found])
    x <- lazy_array("kf.take", x, from_zero(found), axis = axis - 1L, labels = labels)
  }
  dropped <- which(drop & is_given & dim(x) == 1)
  if (any(dropped <= 2)) return(drop(as.array(x)))
  if (length(dropped)) lazy_array("kf.squeeze", x, as.list(dropped - 1L), labels = labels_of(x)[-dropped]) else x
}

# x[k] and x[cbind(i, j)]
listed_entries <- function(x, subscript) {
  is_table <- is.matrix(subscript) && !is.logical(subscript) && ncol(subscript) == rank_of(x)
  if (is_table && is.numeric(subscript) && any(subscript < 1, na.rm = TRUE)) {
    fail("index", "A matrix of subscripts must be positive.")
  }
  at <- if (is_table) {
    along <- function(axis) positions(subscript[, axis], dim(x)[[axis]], labels_of(x)[[axis]], paste("axis", axis))
    do.call(cbind, lapply(seq_len(rank_of(x)), along))
  } else {
    arrayInd(positions(subscript, length(x), NULL, "the array"), dim(x))
  }
  values <- compute("operator.getitem", x, list(from_zero(at[, 1]), from_zero(at[, 2])))
  as.vector(values[cbind(seq_len(nrow(at)), at[, -(1:2), drop = FALSE])])
}

`[.kernfold_lazy` <- function(x, ...) {
  fail("type", "A ", class(x)[[1]], " takes no subscripts.", if (is.LazyTensor(x)) " Use elem() or extract().")
}

`[<-.kernfold_lazy` <- function(x, ..., value) {
  fail("type", "Cannot assign into a lazy array. Use ifelse(), with row_index() and col_index() for positions.")
}

array_diagonal <- function(x, names = TRUE) {
  need_array(x, "diag")
  need_matrix(x, "diag")
  labels <- lapply(labels_of(x), `[`, seq_len(min(dim(x))))
  labelled(compute(".diagonal", x), if (names && identical(labels[[1]], labels[[2]])) labels)
}
