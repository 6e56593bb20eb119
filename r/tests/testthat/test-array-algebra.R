K <- exp(-sqdist(rows(x), cols(y)))
G <- exp(-sqdist(rows(y), cols(y)))
dense_G <- exp(-squared_distances(y, y))

test_that("%*% takes a lazy factor on either side", {
  expect_same(K %*% b, dense_K %*% b)
  expect_same(K %*% b[, 1], dense_K %*% b[, 1])
  expect_same(K %*% seq_len(N), dense_K %*% seq_len(N))
  expect_same(t(x) %*% K, t(x) %*% dense_K)
  expect_same(x[, 1] %*% K, x[, 1] %*% dense_K)
  expect_same(rows(1:2) %*% 1:3, cbind(1:2) %*% 1:3)
  expect_same((K > 0.5) %*% (b > 0), (dense_K > 0.5) %*% (b > 0))
  expect_error(K %*% x, "13 x 17 by 13 x 3", class = "kernfold_value_error")
  skip_if(getRversion() < "4.4")
  expect_same(crossprod(K, x), crossprod(dense_K, x))
  expect_same(as.matrix(tcrossprod(K)), tcrossprod(dense_K))
})

test_that("a product of lazy matrices is an operator", {
  A <- 2 * (t(K) %*% K) + G - diag(N) / 4
  dense_A <- 2 * crossprod(dense_K) + dense_G - diag(N) / 4
  expect_output(print(A), "<LazyOperator 17 x 17>")
  expect_same(A %*% b, dense_A %*% b)
  expect_same(as.matrix(t(-(K %*% A) / 3)), t(-(dense_K %*% dense_A) / 3))
  expect_equal(solve(A, b, shift = 1), solve(dense_A + diag(N), b), tolerance = 1e-6)
  for (bad in expression(exp(A), A * A, A + 1, sum(A), A[1, 1], diag(A))) {
    expect_error(eval(bad), class = "kernfold_type_error")
  }
})

test_that("solve() agrees with base R", {
  expect_equal(solve(G, b, shift = 0.1, rtol = 1e-12), solve(dense_G + diag(0.1, N), b), tolerance = 1e-9)
  expect_equal(solve(G, b[, 1], shift = 1:N), solve(dense_G + diag(1:N), b[, 1]), tolerance = 1e-6)
  expect_equal(solve(G, b, -0.3, method = "minres", precond = 0), solve(dense_G - diag(0.3, N), b), tolerance = 1e-6)
  ridge <- solve(crossprod(dense_K) + diag(N), crossprod(dense_K, x))
  expect_equal(solve(K, x, 1, method = "lstsq"), ridge, tolerance = 1e-6)
  outcome <- solve(G, b, shift = 0.1, x0 = solve(dense_G + diag(0.1, N), b), info = TRUE)
  expect_identical(outcome[c("status", "steps")], list(status = "converged", steps = 0L))
  expect_error(solve(G), "right-hand side", class = "kernfold_value_error")
  expect_error(solve(G, b, lambda = 1), "lambda", class = "kernfold_type_error")
})

test_that("a solve that fails says why, and keeps its best result", {
  error <- expect_error(solve(G, b, shift = 1e-3, maxiter = 1, precond = 0), class = "kernfold_convergence_error")
  expect_identical(error$status, "step limit")
  expect_identical(dim(error$x), dim(b))
  expect_no_match(conditionMessage(error), "on_failure")
})

test_that("spectra agree with eigen()", {
  expected <- eigen(dense_G, symmetric = TRUE)
  found <- eigsh(G, 2)
  expect_equal(found$values, expected$values[1:2], tolerance = 1e-7)
  expect_equal(abs(found$vectors), abs(expected$vectors[, 1:2]), tolerance = 1e-6)
  expect_equal(logdet(G, shift = 0.1), sum(log(expected$values + 0.1)), tolerance = 0.02)
})

test_that("each pair may hold a matrix, in R's layout", {
  matrices <- array(rnorm(M * 9), c(M, 3, 3))
  W <- matrix(rnorm(6), 3)
  S <- rows(matrices) + parameter(diag(3))
  d <- rows(x) - cols(y)
  one <- matrices[4, , ] + diag(3)
  expect_same((d %*% W)[4, 2, ], c(dense_d[4, 2, ] %*% W))
  expect_same(as.matrix(d %*% W[, 1]), apply(dense_d, 1:2, crossprod, W[, 1]))
  expect_same((S %*% d)[4, 2, ], c(one %*% dense_d[4, 2, ]))
  expect_same(solve(S, d)[4, 2, ], solve(one, dense_d[4, 2, ]))
  expect_same(solve(S)[4, 1, , ], solve(one))
  expect_same(det(S)[4, 1], base::det(one))
  square <- aperm(S, c(1, 2, 4, 3)) %*% S
  expect_same(chol(square)[4, 1, , ], chol(crossprod(one)))
  expect_same(logdet(square)[4, 1], log(base::det(crossprod(one))))
})
