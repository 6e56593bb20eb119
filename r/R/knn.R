# Nearest neighbours between plain point sets.

knn <- function(x, y = x, k = 1, metric = "euclidean") {
  queries <- plain_matrix(x, "`x`")
  points <- plain_matrix(y, "`y`")
  k <- whole_number(k, "`k`", 1)
  found <- compute("kf.ops.knn", held(queries), held(points), k, metric)
  indices <- as_indices(found$indices)
  # Python pads with -1 where there are fewer than k points.
  indices[indices == 0L] <- NA
  labels <- list(rownames(queries), NULL)
  list(distances = labelled(found$distances, labels), indices = labelled(indices, labels))
}
