test_that("masked functions work on lazy arrays", {
  u <- c(-1, NaN, 2)
  v <- c(0.5, 3)
  expect_same(as.matrix(pmin(1, rows(u), cols(v))), base::pmin(outer(u, v, base::pmin), 1))
  expect_same(as.matrix(pmax(rows(u), cols(v), na.rm = TRUE)), outer(u, v, base::pmax, na.rm = TRUE))
  expect_same(as.matrix(atan2(rows(u), cols(v))), outer(u, v, base::atan2))
  d2 <- sqdist(rows(x), cols(y))
  expect_same(as.matrix(ifelse(d2 < 0.5, -d2, 7)), base::ifelse(dense_d2 < 0.5, -dense_d2, 7))
  expect_same(as.numeric(ifelse(rows(c(0, -2)), 1, 5)), c(5, 1))
})

test_that("they are unchanged on ordinary values", {
  calls <- expression(
    rowSums(iris[1:4]), colSums(dense_d, dims = 2), rowMeans(cbind(1, NA), TRUE), colMeans(x),
    pmin(c(a = 1L, b = 5L), 3L), pmax(NA, 1, na.rm = TRUE), atan2(x = 1, y = 2), det(crossprod(x)),
    ifelse(c(a = TRUE, b = NA), "yes", stop("unused")),
    diag(3), diag(2, 3), diag(nrow = 2), diag(x), diag(1:2, ncol = 3)
  )
  original <- list2env(list(x = x, dense_d = dense_d, iris = iris), parent = baseenv())
  for (call in calls) expect_identical(eval(call), eval(call, original), info = deparse(call))
})

test_that("step() still finds the data of its caller", {
  local_cars <- mtcars
  fit <- lm(mpg ~ wt + qsec + drat, local_cars)
  expect_identical(coef(step(fit, trace = 0)), coef(stats::step(fit, trace = 0)))
})

test_that("the versions of a package attached earlier are kept, and attaching starts no Python", {
  skip_if_not_installed("Matrix")
  output <- run_r(c(
    "library(Matrix); library(kernfold, warn.conflicts = FALSE)",
    "A <- sparseMatrix(1:2, 1:2, x = c(2, 3))",
    "cat(rowSums(A), diag(A), det(A), reticulate::py_available())"
  ))
  expect_identical(output, "2 3 2 3 6 FALSE")
})
