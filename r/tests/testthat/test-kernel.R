points <- c("x = Vi(3)", "y = Vj(3)")
gauss <- keops_kernel("Sum_Reduction(Exp(-s * SqNorm2(x - y)) * b, 1)", c(points, "b = Vj(2)", "s = Pm(1)"))
dense_gauss <- function(x, y, b, s) exp(-s * squared_distances(x, y)) %*% b

test_that("the last number is the index that is reduced", {
  over_j <- keops_kernel("Sum_Reduction((x|y), 1)", c("x=Vi(3)", "y=Vj(3)"))
  expect_same(over_j(list(x, y)), cbind(base::rowSums(x %*% t(y))))
  expect_same(keops_kernel("Sum_Reduction((x|y), 0)", points)(list(x, y)), cbind(base::colSums(x %*% t(y))))
  expect_output(print(over_j), "Sum_Reduction((x|y), 1) of x=Vi(3), y=Vj(3)", fixed = TRUE)
})

test_that("inputs come by position or by name, in either orientation", {
  expected <- dense_gauss(x, y, b, 2)
  expect_same(gauss(list(x, y, b, 2L)), expected)
  expect_same(gauss(list(s = 2, b = as.data.frame(b), y = y, x = x)), expected)
  expect_same(gauss(list(s = 2, x, y, b)), expected)
  expect_same(gauss(list(t(x), t(y), t(b), 2), inner_dim = "row"), expected)
  expect_same(gauss(list(t(x), t(y), t(b), matrix(2)), inner_dim = 0), expected)
  expect_same(gauss(list(x[1, ], y, b, 2)), expected[1, , drop = FALSE])
})

test_that("a complex input counts as two columns", {
  product <- keops_kernel("Sum_Reduction(ComplexMult(x, y), 1)", c("x=Vi(2)", "y=Vj(2)"))
  expect_same(product(list(c(1i, 2), cbind(c(1, 3), c(1, 0)))), rbind(c(-1, 4), c(8, 2)))
})

test_that("variables are declared in any of KeOps's ways", {
  expected <- cbind(base::rowSums(dense_d2))
  expect_same(keops_kernel("Sum_Reduction(SqDist(x,y), 1)", c("y=Vj(1,3)", "x=Vi(0,3)"))(list(x, y)), expected)
  expect_same(keops_kernel("Sum_Reduction(SqDist(Var(0,3,0), Vj(1,3)), 1)", "Vi(3)")(list(x, y)), expected)
  twice <- keops_kernel("Sum_Reduction(SqDist(u,v), 1)", c("u=Vi(0,3)", "v=Vj(0,3)"))
  expect_same(twice(list(x)), cbind(base::rowSums(squared_distances(x, x))))
  expect_same(keops_kernel("Sum_Reduction(x, 1)", points, "kahan_scheme")(list(x, y)), N * x)
})

test_that("every kind of reduction is read", {
  run <- function(formula) keops_kernel(formula, points)(list(x, y))
  expect_identical(run("ArgKMin_Reduction(SqDist(x,y), 2, 1)"), t(apply(dense_d2, 1, order))[, 1:2])
  expect_same(run("KMin_Reduction(SqDist(x,y), 1, 0)"), cbind(apply(dense_d2, 2, min)))
  expect_identical(run("Max_ArgMax_Reduction(SqDist(x,y), 1)")$indices, cbind(apply(dense_d2, 1, which.max)))
  expect_same(run("LogSumExp_Reduction(-SqDist(x,y), 0)"), cbind(log(base::colSums(dense_K))))
  expect_same(run("LogSumExp_Reduction(-SqDist(x,y), y, 1)"), log(dense_K %*% y))
  expect_same(run("SumSoftMaxWeight_Reduction(-SqDist(x,y), 1, Extract(y,0,2))"), proportions(dense_K, 1) %*% y[, 1:2])
})

test_that("keops_grad() gives the gradient in each argument", {
  input <- list(x = x, y = y, b = b, s = 2)
  eta <- x[, 1:2]
  for (name in names(input)) {
    loss <- function(value) sum(eta * do.call(dense_gauss, replace(input, name, list(value))))
    expected <- as.matrix(numeric_gradient(loss, input[[name]]))
    expect_equal(keops_grad(gauss, name)(c(input, list(eta))), expected, tolerance = 1e-6, info = name)
  }
  expect_same(keops_grad(gauss, 1)(c(input, list(eta = eta))), keops_grad(gauss, "y")(c(input, list(eta))))
})

test_that("a gradient is an operator, and can be written in the formula", {
  eta <- x[, 1:2]
  first <- keops_grad(gauss, "x")
  loss <- function(y) sum(x * first(list(x, y, b, 2, eta)))
  expect_equal(keops_grad(first, "y")(list(x, y, b, 2, eta, x)), numeric_gradient(loss, y), tolerance = 1e-6)
  written <- keops_kernel(first()$formula, first()$args)
  expect_same(written(list(x, y, b, 2, eta)), first(list(x, y, b, 2, eta)))
})

test_that("eta has the rows of the result, or else those of the variable", {
  gradient <- keops_grad(keops_kernel("Sum_Reduction(SqNorm2(x-y), 0)", points), "x")
  expect_same(gradient(list(x, y, y[, 1])), 2 * apply(dense_d, 3, `%*%`, y[, 1]))
  expect_same(gradient(list(x, y, x[, 1])), 2 * x[, 1] * apply(dense_d, c(1, 3), sum))
})

test_that("one matrix given twice is two variables", {
  product <- keops_kernel("Sum_Reduction((u|v), 1)", c("u=Vi(3)", "v=Vi(3)"))
  expect_same(keops_grad(product, "u")(list(x, x, rep(1, M))), x)
})

test_that("other reductions have first gradients", {
  references <- list(
    "LogSumExp_Reduction(-SqDist(x,y), 1)" = function(d2, y) log(base::rowSums(exp(-d2))),
    "LogSumExp_Reduction(-SqDist(x,y), y, 1)" = function(d2, y) log(exp(-d2) %*% y),
    "SumSoftMaxWeight_Reduction(-SqDist(x,y), y, 1)" = function(d2, y) proportions(exp(-d2), 1) %*% y,
    "Min_Reduction(SqDist(x,y), 1)" = function(d2, y) apply(d2, 1, min),
    "Max_Reduction(SqDist(x,y), 0)" = function(d2, y) apply(d2, 2, max)
  )
  for (formula in names(references)) {
    result <- function(y) references[[formula]](squared_distances(x, y), y)
    eta <- sin(7 * result(y))
    gradient <- keops_grad(keops_kernel(formula, points), "y")
    expected <- numeric_gradient(function(y) sum(eta * result(y)), y)
    expect_equal(gradient(list(x, y, eta)), expected, tolerance = 1e-6, info = formula)
    expect_error(keops_grad(gradient, "x"), "Only a sum", class = "kernfold_value_error")
  }
})

test_that("a fault is named when the operator is made or called", {
  faults <- list(
    "as a reduction" = quote(keops_kernel("SqDist(x,y)", points)),
    "0 for i" = quote(keops_kernel("Sum_Reduction(x, 2)", points)),
    "as a reduction" = quote(keops_kernel("Sum_Reduction(x, 1) + Sum_Reduction(y, 1)", points)),
    "'SqDist'" = quote(keops_kernel("Sum_Reduction(SqDsit(x,y), 1)", points)),
    "'Sum'" = quote(keops_kernel("Sun_Reduction(x, 1)", points)),
    "Cannot read the argument" = quote(keops_kernel("Sum_Reduction(x, 1)", "x=Vk(3)")),
    "without a gap" = quote(keops_kernel("Sum_Reduction(x, 1)", "x=Vi(1,3)")),
    "`K`" = quote(keops_kernel("KMin_Reduction(x, 1)", points)),
    "no gradient" = quote(keops_grad(keops_kernel("ArgMin_Reduction(x - y, 1)", points), "x")),
    "`var`" = quote(keops_grad(gauss, "z")),
    "`var`" = quote(keops_grad(gauss, 4)),
    "4 input" = quote(gauss(list(x, y))),
    "are named" = quote(gauss(list(x = x, y = y, b = b, sigma = 1))),
    "`y` is declared" = quote(gauss(list(x, b, y, 1))),
    "17 and 13" = quote(gauss(list(x, y, x[, 1:2], 1)))
  )
  for (k in seq_along(faults)) {
    expect_error(eval(faults[[k]]), names(faults)[[k]], fixed = TRUE, class = "kernfold_value_error")
  }
})
