d <- rows(x) - cols(y)
d2 <- sqnorm2(d)

test_that("reductions agree with apply()", {
  for (name in c("sum", "prod", "min", "max", "mean")) {
    f <- get(name)
    expect_same(f(d2), f(dense_d2), info = name)
    expect_same(f(d2, index = "j"), apply(dense_d2, 1, f), info = name)
    expect_same(f(d, "i"), apply(dense_d, 2:3, f), info = name)
    expect_same(as.matrix(f(d, index = "value")), apply(dense_d, 1:2, f), info = name)
  }
  expect_same(sum(d, index = c(1, 3)), apply(dense_d, 2, sum))
  expect_same(range(d2), range(dense_d2))
  expect_same(max(d2, 0.1, d), max(dense_d2, 0.1, dense_d))
  expect_identical(any(d2 < 0.1, index = "j"), apply(dense_d2 < 0.1, 1, any))
  expect_identical(c(all(d2 > 0), all(d2 > 0.5)), c(TRUE, FALSE))
  expect_equal(sum(d2 < 0.5), sum(dense_d2 < 0.5))
  expect_same(as.matrix(sum(d > 0, "value") / 2), apply(dense_d > 0, 1:2, sum) / 2)
})

test_that("rowSums() and its like take dims", {
  for (name in c("rowSums", "colSums", "rowMeans", "colMeans")) {
    expect_same(get(name)(d), get(name, baseenv())(dense_d), info = name)
    expect_same(c(as.array(get(name)(d, dims = 2))), c(get(name, baseenv())(dense_d, dims = 2)), info = name)
  }
  expect_true(is.LazyArray(rowSums(d, dims = 2)))
})

test_that("NaN propagates unless na.rm is set", {
  u <- c(2, NaN, 5)
  lazy <- rows(1:2) * cols(u)
  for (f in list(sum, prod, min, max, mean)) {
    expect_same(f(lazy, index = "j"), c(NaN, NaN))
    expect_same(f(lazy, index = "j", na.rm = TRUE), apply(outer(1:2, u), 1, f, na.rm = TRUE))
  }
  expect_same(colMeans(lazy, na.rm = TRUE), base::colMeans(outer(1:2, u), na.rm = TRUE))
})

test_that("no points give empty results", {
  expect_same(rowSums(sqdist(rows(x), cols(y[0, ]))), numeric(M))
  expect_same(sqdist(rows(x[0, ]), cols(y)) %*% b, matrix(0, 0, 2))
})

test_that("log-sum-exp and softmax are stable", {
  expect_same(logsumexp(1000 - d2, "j"), 1000 + log(base::rowSums(dense_K)))
  expect_same(logsumexp(-d2), log(sum(dense_K)))
  expect_same(logsumexp(-d2, "j", y[, 1]), c(log(dense_K %*% y[, 1])))
  expect_same(logsumexp(-d2, "i", x[, 1]), c(log(x[, 1] %*% dense_K)))
  expect_same(logsumexp(-d2, "j", cols(y)), log(dense_K %*% y))
  expect_same(softmax(1000 - d2) %*% b, proportions(dense_K, 1) %*% b)
  expect_same(as.matrix(softmax(-d2, "i")), proportions(dense_K, 2))
})

test_that("positions count from 1, as those of which.min() do", {
  expect_identical(argmin(d2, "j"), apply(dense_d2, 1, which.min))
  expect_identical(argmax(d2, "i"), apply(dense_d2, 2, which.max))
  expect_identical(argmin(d, "j"), apply(dense_d, c(1, 3), which.min))
  expect_identical(c(argmin(d2), argmax(d)), c(which.min(dense_d2), which.max(dense_d)))
  expect_equal(as.matrix(argmax(d, "value")), apply(dense_d, 1:2, which.max))
  gaps <- as_lazy(rbind(c(NA, 3, 1, 1), NA, c(1, NA, 4, 4)))
  expect_identical(argmin(gaps, "j"), c(3L, NA, 1L))
  expect_identical(argmax(gaps, "j"), c(2L, NA, 3L))
  expect_identical(argmin(gaps), 3L)
})

test_that("the k best agree with order()", {
  expect_identical(kmin(d2, 4)$indices, t(apply(dense_d2, 1, order))[, 1:4])
  expect_same(kmin(d2, 4)$values, t(apply(dense_d2, 1, sort))[, 1:4])
  expect_identical(kmax(d2, 2L, "i")$indices, t(apply(-dense_d2, 2, order))[, 1:2])
  for (k in list(0, 2.5, NA, N + 1, "a")) expect_error(kmin(d2, k), class = "kernfold_value_error")
})

test_that("knn() finds the nearest", {
  found <- knn(x, as.data.frame(y), 3)
  expect_identical(found$indices, t(apply(dense_d2, 1, order))[, 1:3])
  expect_same(found$distances, t(apply(sqrt(dense_d2), 1, sort))[, 1:3])
  manhattan <- base::rowSums(abs(dense_d), dims = 2)
  expect_identical(c(knn(x, y, metric = "manhattan")$indices), apply(manhattan, 1, which.min))
  expect_identical(knn(c(a = 0, b = 5), k = 3)$indices, rbind(a = c(1L, 2L, NA), b = c(2L, 1L, NA)))
})

test_that("a wrong axis or argument is named", {
  for (index in list("k", "value", 3, 0, c(1, 1), NA)) {
    expect_error(sum(d2, index = index), class = "kernfold_value_error")
  }
  expect_error(sum(d2, axis = 1), "axis", class = "kernfold_type_error")
  expect_error(mean(d2, trim = 0.1), "trim", class = "kernfold_type_error")
})
