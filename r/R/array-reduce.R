# Reductions of a LazyArray. Over the rows or the columns they give R values; within a pair's value they stay lazy.

# The axes that `index` stands for, from 1.
axes_of <- function(x, index) {
  every <- seq_len(rank_of(x))
  if (is.null(index)) return(every)
  named <- list(i = 1L, j = 2L, value = every[-(1:2)])
  axes <- if (is.character(index) && all(index %in% names(named))) unlist(named[index]) else index
  if (!length(axes) || !is_whole(axes) || !all(axes %in% every) || anyDuplicated(axes)) {
    fail(
      "value", "Cannot reduce an array of ", shown_dim(dim(x)), " over ", shown_value(index), ". ",
      'Give "i" for the rows, "j" for the columns, "value" for any further axes, or the numbers of axes.'
    )
  }
  sort(as.integer(axes))
}

python_axes <- function(axes) if (length(axes) == 1) axes - 1L else as.list(axes - 1L)

folded <- function(name, x, axes, labels = labels_of(x), ...) {
  method <- paste0(".", name)
  if (all(axes > 2)) return(lazy_array(method, x, axis = python_axes(axes), ..., labels = labels[-axes]))
  labelled(compute_on_device(method, x, axis = python_axes(axes), ...), if (length(axes) < rank_of(x)) labels[-axes])
}

# What takes the place of NaN under `na.rm`.
IDENTITIES <- c(sum = 0, prod = 1, min = Inf, max = -Inf, any = 0, all = 1)

without_nan <- function(x, replacement) if (is_discrete(x)) x else ifelse(is.na(x), replacement, x)

reduce_array <- function(name, x, index = NULL, na.rm = FALSE) {
  axes <- axes_of(x, index)
  na.rm <- one_of(na.rm, "`na.rm`", c(FALSE, TRUE))
  if (na.rm && name == "mean") return(reduce_array("sum", x, axes, TRUE) / reduce_array("sum", !is.na(x), axes))
  if (na.rm) x <- without_nan(x, IDENTITIES[[name]])
  # A sum of logicals is counted exactly, whatever the precision.
  folded(name, if (name %in% c("sum", "any", "all")) x else as_arithmetic(x), axes)
}

# sum(x, ...) and the rest of the Summary group. As in base R, further arguments join the total.
summarise_array <- function(name, operands, index, na.rm) {
  if (length(operands) == 2 && is.null(index) && is.character(operands[[2]])) {
    return(summarise_array(name, operands[1], operands[[2]], na.rm))
  }
  if (length(operands) > 1) {
    if (!is.null(index)) fail("value", "With `index`, ", name, "() takes one array.")
    named <- setdiff(rlang::names2(operands[-1]), "")
    if (length(named)) fail("type", "Unused argument: ", toString(named), ". The axis is given as `index`.")
    totals <- lapply(operands, function(x) do.call(name, list(x, na.rm = na.rm)))
    return(do.call(name, totals))
  }
  if (name != "range") return(reduce_array(name, operands[[1]], index, na.rm))
  if (!is.null(index)) fail("value", "range() takes no `index`. Use min() and max().")
  c(reduce_array("min", operands[[1]], NULL, na.rm), reduce_array("max", operands[[1]], NULL, na.rm))
}

mean.kernfold_lazy <- function(x, index = NULL, na.rm = FALSE, ...) {
  need_array(x, "mean")
  refuse_extra(...)
  reduce_array("mean", x, index, na.rm)
}

# rowSums() and its like, which keep the first `dims` axes or else reduce those.
reduce_margin <- function(name, keeps_first, x, na.rm, dims) {
  dims <- one_of(dims, "`dims`", seq_len(rank_of(x) - 1))
  reduce_array(name, x, if (keeps_first) seq(dims + 1, rank_of(x)) else seq_len(dims), na.rm)
}

array_logsumexp <- function(x, index = NULL, weight = NULL) {
  axes <- axes_of(x, index)
  if (is.null(weight)) return(folded("logsumexp", as_arithmetic(x), axes))
  # A vector of weights lies along the axis that is summed.
  if (identical(axes, 2L) && is.null(dim(weight)) && length(weight) > 1) weight <- cols(weight)
  joint <- aligned(list(x, weight))
  operands <- lapply(joint$operands, as_arithmetic)
  folded("logsumexp", operands[[1]], axes, joint$labels, weights = operands[[2]])
}

softmax <- function(x, index = "j") {
  need_array(x, "softmax")
  lazy_array(".softmax", as_arithmetic(x), axis = python_axes(axes_of(x, index)), labels = dimnames(x))
}

# The `k` best of each row or column. NaN comes last.
ranked <- function(name, x, k, index) {
  need_array(x, name)
  axes <- axes_of(x, index)
  if (length(axes) > 1 || axes > 2) fail("value", name, '() runs over "i" or over "j", not ', shown_value(index), ".")
  if (axes == 1) x <- t(x)
  k <- whole_number(k, "`k`", 1)
  if (k > ncol(x)) fail("value", "Cannot take the best ", k, " of ", ncol(x), " values. Lower `k`.")
  # Python's kmax would put NaN first.
  signed <- if (name == "kmin") identity else `-`
  found <- compute_on_device(".kmin", signed(as_arithmetic(x)), k, axis = 1L)
  labels <- replace(labels_of(x), 2, list(NULL))
  list(values = labelled(signed(found[[1]]), labels), indices = labelled(as_indices(found[[2]]), labels))
}

kmin <- function(x, k, index = "j") ranked("kmin", x, k, index)

kmax <- function(x, k, index = "j") ranked("kmax", x, k, index)

# As which.min() and which.max() do, this skips NaN and takes the first of equals. `extreme` is "min" or "max".
array_position <- function(extreme, x, index = NULL) {
  if (is.null(index)) return(overall_position(extreme, x))
  axis <- axes_of(x, index)
  if (length(axis) > 1) fail("value", "arg", extreme, "() runs over one axis, or over all.")
  if (axis > 2) return(folded(paste0("arg", extreme), without_nan(as_arithmetic(x), IDENTITIES[[extreme]]), axis) + 1)
  found <- ranked(paste0("k", extreme), x, 1, axis)
  labelled(array(replace(found$indices, is.na(found$values), NA), dim(x)[-axis]), labels_of(x)[-axis])
}

# The position among all entries, column by column. It is a double if an integer cannot hold it.
overall_position <- function(extreme, x) {
  found <- ranked(paste0("k", extreme), x, 1, "i")
  column <- unname(if (extreme == "min") which.min(found$values) else which.max(found$values))
  position <- (column - 1) * nrow(x) + as.vector(found$indices)[column]
  if (is_whole(position)) as.integer(position) else position
}
