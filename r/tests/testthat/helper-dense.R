# The points of most tests, and dense references that use base R alone.

set.seed(1)
M <- 13
N <- 17
x <- matrix(runif(M * 3), M)
y <- matrix(runif(N * 3), N)
b <- matrix(rnorm(N * 2), N)

# The M x N x D array of x[i, ] - y[j, ].
differences <- function(x, y) sapply(seq_len(ncol(x)), function(d) outer(x[, d], y[, d], "-"), simplify = "array")

squared_distances <- function(x, y) base::rowSums(differences(x, y)^2, dims = 2)

dense_d <- differences(x, y)
dense_d2 <- squared_distances(x, y)
dense_K <- exp(-dense_d2)

# By central differences, of a function with one number as its value.
numeric_gradient <- function(f, at, h = 1e-6) {
  at[] <- vapply(seq_along(at), function(k) (f(replace(at, k, at[k] + h)) - f(replace(at, k, at[k] - h))) / (2 * h), 0)
  at
}

# Counts NA and NaN as different, which expect_equal() does not.
expect_same <- function(object, expected, ...) {
  expect_equal(object, expected, tolerance = 1e-11, ...)
  expect_identical(is.nan(object), is.nan(expected), ...)
}

# What another R process prints. It sees the libraries of this one.
run_r <- function(code, variables = character()) {
  withr::local_envvar(c(R_LIBS = paste(.libPaths(), collapse = .Platform$path.sep), R_TESTS = "", variables))
  script <- withr::local_tempfile(lines = code)
  suppressWarnings(system2(file.path(R.home("bin"), "Rscript"), shQuote(script), stdout = TRUE, stderr = TRUE))
}
