x_i <- LazyTensor(x, index = "i")
y_j <- LazyTensor(y, index = "j")
D <- sqdist(x_i, y_j)

# The rows of a formula in i alone.
values_of <- function(f) sum(f, "j")

test_that("variables know what they are", {
  expect_identical(dim(x_i - y_j), c(13L, 17L, 3L))
  expect_identical(c(get_inner_dim(x_i), D$dimres, get_inner_dim(Pm(1:4))), c(3L, 1L, 4L))
  expect_identical(D$data, list(x, y))
  expect_match(D$formula, "SqDist")
  expect_output(print(D), "<LazyTensor 13 x 17 x 1, double>")
  kinds <- function(t) c(is.LazyMatrix(t), is.LazyVector(t), is.LazyParameter(t), is.ComplexLazyParameter(t))
  expect_identical(which(kinds(x_i)), 1L)
  expect_identical(which(kinds(Pm(1:3))), 2L)
  expect_identical(which(kinds(LazyTensor(3.14))), 2:3)
  expect_identical(which(kinds(Pm(1i))), c(2L, 4L))
  expect_false(is.LazyTensor(x))
})

test_that("sums give one row for each point that is left", {
  K <- exp(-sum((x_i - y_j)^2) / 0.5^2)
  dense <- exp(-dense_d2 / 0.25)
  expect_same(sum(K, index = "j"), cbind(base::rowSums(dense)))
  expect_same(sum(K, "i"), cbind(base::colSums(dense)))
  expect_same(sum_reduction(K * Vj(b), "j"), dense %*% b)
  expect_same(reduction.LazyTensor(x_i, "Sum", "i"), t(base::colSums(x)))
  expect_same(K %*% Vj(b), dense %*% b)
  expect_same(K %*% b[, 1], dense %*% b[, 1])
  expect_same(t(x) %*% K, t(x) %*% dense)
  expect_same(t(K) %*% Vj(x), t(dense) %*% x)
  expect_same(sum(x_i | y_j, "j"), x %*% base::colSums(y))
  expect_same(sum(Vi(c(1L, NA)) * Vj(1:2), "j"), cbind(c(3, NaN)))
})

test_that("elementwise functions match their definitions", {
  u <- x - 0.4
  u_i <- Vi(u)
  as_in_r <- expression(
    -u, +u, 2 - u, 0.5 * u, 1 / u, u^3, u^-2, 2^u, abs(u)^1.5, abs(u)^0.5, abs(u)^u, u %% 0.3, u %/% 0.3, sign(u),
    exp(u), log(u + 1), log(u + 1, 3), log2(u + 1), log10(u + 1), sqrt(u + 1), sin(u), cos(u), tan(u), asin(u), acos(u),
    atan(u), atan2(u, 0.3), atan2(1, u), round(u, 1), floor(u), ceiling(u), (u < 0.1) + 2 * (0 <= u) + (u != u)
  )
  for (call in as_in_r) expect_same(values_of(eval(call, list(u = u_i))), eval(call), info = deparse(call))
  cases <- list(
    list(square(u_i), u^2), list(rsqrt(x_i), x^-0.5), list(inv(u_i), 1 / u), list(xlogx(x_i), x * log(x)),
    list(sinxdivx(u_i), sin(u) / u), list(sinc(u_i), sinpi(u) / (pi * u)), list(relu(u_i), base::pmax(u, 0)),
    list(step(u_i), (u >= 0) + 0), list(ifelse(u_i, x_i, 2), base::ifelse(u >= 0, x, 2)),
    list(clamp(u_i, 0, 0.2), base::pmin(base::pmax(u, 0), 0.2)), list(mod(u_i, 0.3, 1), u - 0.3 * floor((u - 1) / 0.3)),
    list(clampint(5 * u_i, -1, 1), base::pmin(base::pmax(5 * u, -1), 1)), list(u_i * c(1, 2, 3), sweep(u, 2, 1:3, "*"))
  )
  for (case in cases) expect_same(values_of(case[[1]]), case[[2]], info = case[[1]]$formula)
})

test_that("functions of vectors match their definitions, with positions from 0", {
  squares <- cbind(base::rowSums(x^2))
  A <- matrix(1:6, 2, byrow = TRUE)
  cases <- list(
    list(sqnorm2(x_i), squares), list(norm2(x_i), sqrt(squares)), list(normalize(x_i), x / sqrt(c(squares))),
    list(weightedsqnorm(x_i, 1:3), x^2 %*% 1:3), list(weightedsqdist(x_i, 1, 0.5), cbind(base::rowSums((x - 1)^2) / 2)),
    list(min(x_i), cbind(apply(x, 1, min))), list(max(x_i, index = NA), cbind(apply(x, 1, max))),
    list(elem(x_i, 2), x[, 3, drop = FALSE]), list(extract(x_i, 1, 2), x[, 2:3]),
    list(elemT(elem(x_i, 0), 1, 4), cbind(0, x[, 1], 0, 0)), list(extractT(x_i, 1, 5), cbind(0, x, 0)),
    list(concat(x_i, c(7, 8)), cbind(x, 7, 8)), list(one_hot(argmax(x_i), 3), (x == apply(x, 1, max)) + 0),
    list(argmin(x_i), cbind(apply(x, 1, which.min) - 1)),
    list(matvecmult(Pm(1:6), x_i), x %*% t(A)), list(vecmatmult(extract(x_i, 0, 2), 1:6), x[, 1:2] %*% A),
    list(tensorprod(x_i, 1:2), x %x% t(1:2)), list(keops_kron(x_i, 1:2, 3, 2), x %x% t(1:2)),
    list(keops_tensordot(1:6, x_i, c(2, 3), 3, 1, 0), x %*% t(A)),
    list(bspline(0:2, elem(x_i, 0), 1), x[, 1, drop = FALSE]),
    list(unaryop.LazyTensor(x_i, "Pow", opt_arg = 3), x^3), list(binaryop.LazyTensor(x_i, x_i, "|", TRUE), squares),
    list(binaryop.LazyTensor(x_i, 1.5, "Powf"), x^1.5), list(ternaryop.LazyTensor(x_i, 0, 2, "Clamp"), x),
    list(laplacian(x_i^3, x_i), 6 * x), list(divergence(x_i^2, x_i), cbind(2 * base::rowSums(x)))
  )
  for (case in cases) expect_same(values_of(case[[1]]), case[[2]], info = case[[1]]$formula)
})

test_that("complex results have two columns for each number", {
  z <- matrix(complex(real = x[, 1:2], imaginary = x[, 2:3] - 0.5), M)
  z_i <- LazyTensor(z, "i", is_complex = TRUE)
  parts <- function(z) cbind(Re(z[, 1]), Im(z[, 1]), Re(z[, 2]), Im(z[, 2]))
  expect_true(is.ComplexLazyTensor(z_i * 2) && is.LazyTensor(z_i) && !is.ComplexLazyTensor(Mod(z_i)))
  for (f in list(Re, Im, Mod, Arg, abs)) expect_same(values_of(f(z_i)), f(z))
  expect_same(values_of(exp(Conj(z_i)) * (1 + 2i) / z_i), parts(exp(Conj(z)) * (1 + 2i) / z))
  expect_same(values_of(real2complex(Vi(b)) + imag2complex(Vi(b)) * exp1j(Vi(b))), parts(b + 1i * b * exp(1i * b)))
  expect_same(values_of(Vi(b, is_complex = TRUE)), parts(b))
  expect_same(values_of(extractT(elem(z_i, 0), 1, 2)), parts(cbind(0, z[, 1])))
})

test_that("selections agree with sort() and order()", {
  smallest <- t(apply(dense_d2, 1, sort))[, 1:3]
  nearest <- t(apply(dense_d2, 1, order))[, 1:3]
  expect_same(Kmin(D, 3, "j"), smallest)
  expect_identical(argKmin(D, K = 3, index = "j"), nearest)
  expect_identical(argKmin_reduction(D, 2L, "i"), t(apply(dense_d2, 2, order))[, 1:2])
  expect_equal(Kmin_argKmin(D, 3, "j"), list(values = smallest, indices = nearest))
  expect_equal(min_argmin(D, "j"), list(values = smallest[, 1, drop = FALSE], indices = nearest[, 1, drop = FALSE]))
  expect_identical(argmin(D, "j"), nearest[, 1, drop = FALSE])
  expect_same(min(x_i - y_j, "i"), apply(dense_d, 2:3, min))
  expect_same(max_reduction(x_i - y_j, "j"), apply(dense_d, c(1, 3), max))
  expect_identical(argmax_reduction(D, "i"), cbind(apply(dense_d2, 2, which.max)))
  expect_identical(max_argmax(D, "i")$indices, argmax(D, "i"))
})

test_that("indices can count from 0, and the default is announced", {
  withr::local_options(kernfold.keops_index_base = 0)
  expect_identical(argmin(D, "j"), cbind(apply(dense_d2, 1, which.min) - 1L))
  expect_identical(argmin(sqdist(rows(x), cols(y)), "j"), apply(dense_d2, 1, which.min))
  withr::local_options(kernfold.keops_index_base = NULL, rlib_message_verbosity = "verbose")
  expect_message(found <- argmin(D, "j"), "from 1", class = "kernfold_index_base")
  expect_identical(found, cbind(apply(dense_d2, 1, which.min)))
})

test_that("log-sum-exp and softmax take weights", {
  expect_same(logsumexp(1000 - D, "j"), cbind(1000 + log(base::rowSums(dense_K))))
  expect_same(logsumexp(-D, "i", x_i), log(t(dense_K) %*% x))
  expect_same(logsumexp_reduction(-D, index = "j", weight = y_j), log(dense_K %*% y))
  expect_same(sumsoftmaxweight(-D, "j", Vj(b)), proportions(dense_K, 1) %*% b)
})

test_that("solve() agrees with base R", {
  expected <- solve(exp(-squared_distances(y, y)) + diag(0.5, N), b)
  G <- exp(-sqdist(Vi(y), y_j))
  expect_equal(solve(G, b, alpha = 0.5), expected, tolerance = 1e-5)
  expect_equal(solve(G, Vi(b), alpha = 0.5, eps = 1e-10), expected, tolerance = 1e-9)
})

test_that("grad() pulls a cotangent back to any variable", {
  eta <- x[, 1]
  s <- Pm(0.7)
  f <- exp(-D * s)
  total <- function(x, y, s) sum(eta * exp(-squared_distances(x, y) * s))
  in_x <- numeric_gradient(function(x) total(x, y, 0.7), x)
  expect_equal(grad(f, Vi(eta), "Sum", var = 0, "j"), in_x, tolerance = 1e-6)
  expect_equal(grad(f, Vi(eta), "Sum", var = Vi(x), "j"), in_x, tolerance = 1e-6)
  expect_equal(grad(f, Vi(eta), "Sum", y_j, "j"), numeric_gradient(function(y) total(x, y, 0.7), y), tolerance = 1e-6)
  in_s <- numeric_gradient(function(s) total(x, y, s), 0.7)
  expect_equal(grad(f, Vi(eta), "Sum", 2, "j"), cbind(in_s, deparse.level = 0), tolerance = 1e-6)
  for (var in list(3, Vi(y), D)) {
    expect_error(grad(f, Vi(eta), "Sum", var, "j"), "variables", class = "kernfold_value_error")
  }
})

test_that("mistakes raise where they are made", {
  wrong_values <- expression(
    LazyTensor(x), LazyTensor(x, "k"), x_i + Vi(y), x_i - Vj(b), sum(D, "k"), Kmin(D, 1.5, "j"), elem(x_i, 3),
    clampint(x_i, 0.5, 1), logsumexp(x_i, "j"), sum(D, "j", na.rm = TRUE), elemT(x_i, 0, 5), D$vars,
    reduction.LazyTensor(D, "Summ", "j")
  )
  for (bad in wrong_values) expect_error(eval(bad), class = "kernfold_value_error", info = deparse(bad))
  wrong_types <- expression(
    Vi("a"), prod(D), tanh(D), D & D, D[1], as.matrix(D), Kmin(rows(x), 1, "i"), rowSums(D), mean(D), sigmoid(1)
  )
  for (bad in wrong_types) expect_error(eval(bad), class = "kernfold_type_error", info = deparse(bad))
})
