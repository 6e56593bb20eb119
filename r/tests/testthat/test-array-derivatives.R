x_i <- rows(x)
y_j <- cols(y)

test_that("gradients agree with finite differences", {
  s <- parameter(0.7)
  scales <- parameter(c(1, 2, 3))
  terms <- exp(-sqnorm2((x_i - y_j) * scales) / s^2) * cols(b[, 1])
  total <- function(x, y, s, v) sum(exp(-squared_distances(x %*% diag(v), y %*% diag(v)) / s^2) %*% b[, 1])
  expect_equal(sum(grad(terms, x_i), "j"), numeric_gradient(function(x) total(x, y, 0.7, 1:3), x), tolerance = 1e-6)
  expect_equal(sum(grad(terms, y_j), "i"), numeric_gradient(function(y) total(x, y, 0.7, 1:3), y), tolerance = 1e-6)
  expect_equal(sum(grad(terms, s)), numeric_gradient(function(s) total(x, y, s, 1:3), 0.7), tolerance = 1e-6)
  expect_equal(
    sum(grad(terms, scales), c("i", "j")), numeric_gradient(function(v) total(x, y, 0.7, v), c(1, 2, 3)),
    tolerance = 1e-6
  )
})

test_that("derivatives nest", {
  K <- exp(-sqdist(x_i, y_j))
  force <- grad(K, x_i)
  hessian <- dense_K[2, 5] * (4 * tcrossprod(dense_d[2, 5, ]) - diag(2, 3))
  expect_same(jacobian(force, x_i)[2, 5, , ], hessian)
  expect_same(jvp(force, x_i, 1:3)[2, 5, ], c(hessian %*% 1:3))
  expect_same(vjp(force, x_i, y_j)[2, 5, ], c(y[5, ] %*% hessian))
  expect_same(as.matrix(laplacian(K, x_i)), dense_K * (4 * dense_d2 - 6))
  expect_same(as.matrix(divergence(force, x_i)), dense_K * (4 * dense_d2 - 6))
})

test_that("one R object is one variable along each axis, and equal parameters are two", {
  expect_same(as.array(grad(sum(rows(x) * rows(x) * cols(x), "value"), rows(x)))[2, 3, ], 2 * x[2, ] * x[3, ])
  first <- parameter(2)
  expect_same(sum(grad(first * parameter(2) * rows(1), first)), 2)
})

test_that("a variable that is not in the formula is refused", {
  expect_error(grad(sqnorm2(x_i), y_j), class = "kernfold_value_error")
  expect_error(grad(sqnorm2(x_i), x), "parameter", class = "kernfold_type_error")
  expect_error(grad(x_i - y_j, x_i), "jacobian", class = "kernfold_value_error")
})
