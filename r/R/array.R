# A LazyArray has the rows, the columns, then the axes of one pair's value. Its Python twin has the same shape.

is.LazyArray <- function(x) inherits(x, "LazyArray")

is_lazy <- function(x) inherits(x, "kernfold_lazy")

# `labels` are its dimnames.
lazy_array <- function(name, ..., labels = NULL) {
  node <- new_node(name, ...)
  if (any(lengths(labels))) node$labels <- labels
  structure(node, class = c(if (node$kind == "operator") "LazyOperator" else "LazyArray", "kernfold_lazy", class(node)))
}

# The dimnames, with an entry for each axis even if there are none.
labels_of <- function(x, rank = rank_of(x)) c(dimnames(x), vector("list", rank))[seq_len(rank)]

points_along <- function(name, x, spare_after) {
  data <- plain_array(x, "A point set")
  lazy_array(name, held_once(data, x), axis = 0L, labels = append(labels_of(data), list(NULL), spare_after))
}

rows <- function(x) points_along("kf.rows", x, 1)

cols <- function(x) points_along("kf.cols", x, 0)

as_lazy <- function(x) {
  if (is.LazyArray(x)) return(x)
  data <- plain_array(x, "`x`")
  if (rank_of(data) == 1) return(rows(data))
  lazy_array("kf.asarray", held(data), trailing = rank_of(data) - 2L, labels = dimnames(data))
}

parameter <- function(x) {
  data <- plain_array(x, "A parameter")
  if (is.null(dim(x)) && length(x) == 1) return(as_lazy(matrix(data)))
  as_lazy(array(data, c(1, 1, dim(data)), c(list(NULL, NULL), labels_of(data))))
}

row_index <- function(n) lazy_array("operator.add", lazy_array("kf.row_index", whole_number(n, "`n`", 0)), 1L)

col_index <- function(n) t(row_index(n))

need_array <- function(x, name) {
  if (!is.LazyArray(x)) fail("type", name, "() takes a LazyArray, as from rows() and cols(), not ", shown_value(x), ".")
}

dim.kernfold_lazy <- function(x) as.integer(x[["shape"]])

dimnames.kernfold_lazy <- function(x) x[["labels"]]

length.kernfold_lazy <- function(x) prod(x[["shape"]])

format.kernfold_lazy <- function(x, ...) {
  kind <- if (x[["kind"]] != "operator") paste0(", ", x[["kind"]])
  paste0("<", class(x)[[1]], " ", shown_dim(dim(x)), kind, ">")
}

print.kernfold_lazy <- function(x, ...) {
  writeLines(format(x))
  invisible(x)
}

str.kernfold_lazy <- function(object, ...) cat("", format(object), "\n")

as.array.kernfold_lazy <- function(x, ...) {
  if (is.LazyTensor(x)) fail("type", "A LazyTensor has no dense form. Reduce it, or build it from rows() and cols().")
  values <- labelled(compute_on_device(".dense", x), dimnames(x))
  if (x[["kind"]] == "integer") storage.mode(values) <- "integer"
  values
}

as.matrix.kernfold_lazy <- function(x, ...) {
  if (any(dim(x)[-(1:2)] != 1)) fail("value", "An array of ", shown_dim(dim(x)), " is no matrix. Use as.array().")
  labelled(array(as.array(x), dim(x)[1:2]), dimnames(x)[1:2])
}

as.double.kernfold_lazy <- function(x, ...) as.double(as.array(x))

t.kernfold_lazy <- function(x) {
  if (is.LazyTensor(x)) return(lazy_tensor(".t", x))
  lazy_array("getattr", x, "T", labels = labels_of(x)[c(2, 1, seq_len(rank_of(x))[-(1:2)])])
}

aperm.LazyArray <- function(a, perm = NULL, ...) {
  refuse_extra(...)
  if (is.null(perm)) perm <- rev(seq_len(rank_of(a)))
  if (!is_whole(perm) || !identical(sort(as.integer(perm)), seq_len(rank_of(a))) || any(perm[1:2] > 2)) {
    fail("value", "`perm` must list each of the ", rank_of(a), " axes once, with the rows and the columns first.")
  }
  lazy_array("kf.permute", a, as.list(as.integer(perm) - 1L), labels = labels_of(a)[perm])
}
