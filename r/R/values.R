# R values on their way to Python and back.

is_numbers <- function(x) is.numeric(x) || is.logical(x) || is.complex(x)

# An array of doubles, complex numbers, or logicals without NA. Python would read other NAs as numbers or as TRUE.
plain_array <- function(x, what) {
  if (is.data.frame(x)) {
    others <- names(x)[!vapply(x, is_numbers, NA)]
    if (length(others)) fail("type", what, " has columns that are not numeric: ", toString(others), ". Drop them.")
  }
  if (is.data.frame(x) || inherits(x, "Matrix")) x <- as.matrix(x)
  if (!is_numbers(x)) {
    fail("type", what, " must be a numeric vector, matrix, array or data frame, not ", shown_value(x), ".")
  }
  if (is.object(x) || is.null(dim(x)) || is.integer(x) || is.logical(x) && anyNA(x)) {
    values <- if (is.complex(x) || is.logical(x) && !anyNA(x)) as.vector(x) else as.double(x)
    x <- if (is.null(dim(x))) array(values, length(x), list(names(x))) else array(values, dim(x), dimnames(x))
  }
  x
}

# As plain_array(), with a vector as one column.
plain_matrix <- function(x, what) {
  x <- plain_array(x, what)
  if (rank_of(x) > 2) fail("value", what, " must be a vector or a matrix, not ", shown_dim(dim(x)), ".")
  if (is.logical(x)) x <- x + 0
  if (rank_of(x) == 1) array(x, c(length(x), 1), list(names(x), NULL)) else x
}

rank_of <- function(x) length(dim(x))

is_one_number <- function(x) !is_node(x) && is_numbers(x) && length(x) == 1

one_number <- function(x) if (is.na(x)) NaN else if (is.complex(x)) as.vector(x) else as.double(x)

is_whole <- function(x) is.numeric(x) && !anyNA(x) && all(x == trunc(x) & abs(x) <= .Machine$integer.max)

# R writes 2 for a double. Python needs an integer.
whole_number <- function(x, what, least = -Inf) {
  if (!is_one_number(x) || !is_whole(x) || x < least) {
    bound <- if (least > -Inf) paste(" from", least)
    fail("value", what, " must be a whole number", bound, ", not ", shown_value(x), ".")
  }
  as.integer(x)
}

one_of <- function(x, what, choices) {
  if (!is.atomic(x) || length(x) != 1 || !x %in% choices) {
    fail("value", what, " must be one of ", toString(vapply(choices, deparse, "")), ", not ", shown_value(x), ".")
  }
  choices[[match(x, choices)]]
}

# A result with names along its axes. With one axis, it is a vector.
labelled <- function(result, labels = NULL) {
  if (rank_of(result) < 2) return(stats::setNames(as.vector(result), labels[[1]]))
  dimnames(result) <- if (any(lengths(labels))) labels
  result
}

# Python's indices count from 0.
as_indices <- function(result, base = 1L) {
  storage.mode(result) <- "integer"
  result + base
}
