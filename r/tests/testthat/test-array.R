test_that("points lie along the rows or the columns", {
  expect_identical(dim(rows(x)), c(13L, 1L, 3L))
  expect_identical(dim(cols(y)), c(1L, 17L, 3L))
  expect_identical(dim(rows(x[, 1])), c(13L, 1L))
  expect_identical(dim(rows(x[, 1, drop = FALSE])), c(13L, 1L, 1L))
  expect_identical(dim(parameter(1:3)), c(1L, 1L, 3L))
  expect_same(as.array(rows(x) - cols(y)), dense_d)
  expect_same(as.matrix(sqdist(rows(x), cols(y))), dense_d2)
  expect_same(as.matrix(rows(x[, 1, drop = FALSE]) - cols(y[, 1])), dense_d[, , 1])
  expect_same(as.numeric(t(sqdist(rows(x), cols(y)))), as.numeric(t(dense_d2)))
  expect_same(as.array(aperm(rows(x) - cols(y), c(2, 1, 3))), aperm(dense_d, c(2, 1, 3)))
})

test_that("a lazy array describes itself without computing", {
  huge <- rows(numeric(1e5)) - cols(numeric(2e5))
  expect_output(print(huge), "<LazyArray 100000 x 200000, double>", fixed = TRUE)
  expect_output(str(list(huge > 0)), "logical")
  expect_identical(c(nrow(huge), ncol(huge), length(huge)), c(1e5, 2e5, 2e10))
})

test_that("operators give what they give on matrices", {
  u <- c(-2.5, -1, 0, 0.5, 2, 3)
  v <- c(-2, 0, 0.5, 1, 3)
  for (name in c("+", "-", "*", "/", "^", "%%", "%/%", "==", "!=", "<", "<=", ">", ">=", "&", "|", "xor")) {
    operator <- get(name)
    expect_same(as.matrix(operator(rows(u), cols(v))), outer(u, v, operator), info = name)
    expect_same(as.matrix(operator(2, cols(v))), t(operator(2, v)), info = name)
  }
  expect_same(as.matrix(!rows(u)), cbind(!u))
})

test_that("logicals and integers count as numbers", {
  near <- sqdist(rows(x), cols(y)) < 0.5
  is_near <- dense_d2 < 0.5
  expect_same(as.matrix(near + near - -near), 3 * is_near)
  expect_same(as.matrix(exp(+near)), exp(is_near))
  expect_same(as.matrix(rows(1:3)^-1L / cols(2L)), cbind(0.5 / 1:3))
  expect_identical(as.matrix(row_index(3)), cbind(1:3))
  expect_identical(as.matrix(row_index(3) != col_index(4)), outer(1:3, 1:4, "!="))
  expect_same(as.matrix(row_index(3) / col_index(4)), outer(1:3, 1:4, "/"))
})

test_that("the maths generics agree with base R", {
  u <- c(-2.5, -1, -0.3, 0, 0.26, 0.5, 1, 1.7, 123.456)
  lacking <- c("digamma", "trigamma", "cumsum", "cumprod", "cummin", "cummax")
  for (name in c(setdiff(methods::getGroupMembers("Math"), lacking), "round", "signif")) {
    expect_same(as.numeric(get(name)(rows(u))), suppressWarnings(get(name)(u)), info = name)
  }
  for (name in lacking) expect_error(get(name)(rows(u)), name, class = "kernfold_type_error")
  expect_same(as.numeric(log(rows(u[u > 0]), base = 3)), log(u[u > 0], 3))
  expect_same(as.numeric(round(rows(u), 1)), round(u, 1))
  expect_same(as.numeric(signif(rows(u), digits = 2)), signif(u, 2))
})

test_that("further functions match their definitions", {
  u <- c(0.1, 0.7, 2)
  expected <- list(
    square = u^2, rsqrt = u^-0.5, inv = 1 / u, relu = u, xlogx = u * log(u), sinc = sinpi(u) / (pi * u),
    sigmoid = plogis(u), softplus = log1p(exp(u)), erf = 2 * pnorm(u * sqrt(2)) - 1, erfc = 2 * pnorm(-u * sqrt(2))
  )
  for (name in names(expected)) expect_same(as.numeric(get(name)(rows(u))), expected[[name]], info = name)
  expect_same(as.numeric(matern(rows(u), 1.5)), (1 + sqrt(3 * u)) * exp(-sqrt(3 * u)))
  expect_same(as.numeric(clamp(rows(u), 0.5, 1)), c(0.5, 0.7, 1))
  d <- rows(x) - cols(y)
  expect_same(as.array(normalize(d)), dense_d / sqrt(c(dense_d2)))
  expect_same(as.array(concat(concat(d, norm2(d)), 7)), array(c(dense_d, sqrt(dense_d2), rep(7, M * N)), c(M, N, 5)))
})

test_that("complex numbers pass both ways", {
  z <- c(1 + 2i, -3i, 0.5)
  for (name in c("Re", "Im", "Mod", "Arg", "Conj", "exp")) {
    expect_equal(as.matrix(get(name)(rows(z) * cols(1:2))), get(name)(outer(z, 1:2)), info = name)
  }
  expect_equal(exp(2i * sqdist(rows(x), cols(y))) %*% b, exp(2i * dense_d2) %*% b)
  expect_same(as.numeric(Arg(rows(c(-1, 1)))), c(pi, 0))
})

test_that("operands line up as R recycles them", {
  K <- exp(-sqdist(rows(x), cols(y)))
  expect_same(as.matrix(K / rowSums(K)), dense_K / base::rowSums(dense_K))
  expect_same(as.matrix(dense_d2 * K - t(b[, 1])), sweep(dense_d2 * dense_K, 2, b[, 1]))
  expect_same(as.array(K * (rows(x) - cols(y))), c(dense_K) * dense_d)
  expect_same(as.array(rows(x) / parameter(1:3))[, 1, ], sweep(x, 2, 1:3, "/"))
  expect_equal(as.matrix(K + as.data.frame(dense_K)), 2 * dense_K, ignore_attr = TRUE)
  expect_error(rows(x) - x, "rows\\(\\), cols\\(\\)", class = "kernfold_value_error")
  expect_error(K * b[, 1], "one value for each row", class = "kernfold_value_error")
  expect_error(rows(x) - cols(b), "13 x 1 x 3 and 1 x 17 x 2", class = "kernfold_value_error")
})

test_that("names follow the points", {
  points <- iris[c(3, 60, 110), 1:4]
  d <- rows(points) - cols(c(a = 1, b = 2))
  expect_identical(dimnames(d), list(rownames(points), c("a", "b"), names(points)))
  expect_identical(dimnames(sum(d, "j")), dimnames(points))
  expect_named(colSums(sqnorm2(d)), c("a", "b"))
  expect_identical(dimnames(t(sqnorm2(d)) %*% points), list(c("a", "b"), names(points)))
  expect_same(d["60", "b", "Petal.Width"], points["60", "Petal.Width"] - 2)
})

test_that("NA of any type is NaN", {
  for (values in list(c(1, NA), c(1L, NA), c(TRUE, NA))) expect_same(rowSums(rows(values) * cols(1:2)), c(3, NaN))
  expect_same(sum(rows(1:2) + NA), NaN)
  expect_identical(as.matrix(is.na(rows(c(1, NA, NaN)))), cbind(c(FALSE, TRUE, TRUE)))
  expect_identical(as.matrix(is.finite(rows(c(1, NA, Inf)))), cbind(c(TRUE, FALSE, FALSE)))
  expect_identical(as.matrix(rows(c(1, NA)) > 0), cbind(c(TRUE, FALSE)))
  withr::local_options(kernfold.precision = "float32")
  expect_no_warning(expect_same(as.numeric(rows(c(1, NA))), c(1, NaN)))
})

test_that("subscripts work as on an array", {
  d <- rows(x) - cols(y)
  K <- exp(-sqnorm2(d))
  expect_same(as.matrix(K[c(3, 1, 1), -(1:5)]), dense_K[c(3, 1, 1), -(1:5)])
  expect_same(as.matrix(K[c(TRUE, FALSE), ]), dense_K[c(TRUE, FALSE), ])
  expect_same(as.matrix(K[2, , drop = FALSE]), dense_K[2, , drop = FALSE])
  expect_same(as.matrix(K[0, ]), dense_K[0, ])
  expect_same(K[2, ], dense_K[2, ])
  expect_same(K[, N], dense_K[, N])
  expect_same(K[2, 3], dense_K[2, 3])
  expect_same(K[c(1, 20, M * N)], dense_K[c(1, 20, M * N)])
  expect_same(K[dense_K > 0.8], dense_K[dense_K > 0.8])
  expect_same(K[cbind(1:3, 4:6)], dense_K[cbind(1:3, 4:6)])
  expect_same(diag(K), base::diag(dense_K))
  expect_same(as.matrix(d[, , 2]), dense_d[, , 2])
  expect_same(as.array(d[, , 3:2]), dense_d[, , 3:2])
  expect_same(d[4, , ], dense_d[4, , ])
  expect_same(d[cbind(1:2, 3:4, 2:3)], dense_d[cbind(1:2, 3:4, 2:3)])
  for (bad in expression(K[M + 1, ], K[NA_integer_, ], K["a", ], K[c(-1, 1), ], K[, , 1], K[cbind(-1, 1)])) {
    expect_error(eval(bad), class = "kernfold_index_error")
  }
  expect_error(K[1, 1] <- 0, "ifelse", class = "kernfold_type_error")
})

test_that("what is not numbers is refused", {
  for (bad in list("a", factor(1:2), list(1), NULL, Sys.Date())) expect_error(rows(bad), class = "kernfold_type_error")
  expect_error(rows(iris), "Species", class = "kernfold_type_error")
  expect_error(rows(x) + Vi(x), "LazyTensor", class = "kernfold_type_error")
})
