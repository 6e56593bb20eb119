# A Gaussian product from R, beside the same in a Python process of its own. Exits with 1 if R is over 20% slower.
# Run it with: tools/platforms/r.sh PYTHON FOLDER bench

library(kernfold, warn.conflicts = FALSE)

N <- 20000
ROUNDS <- 7
RUNS <- 3
MOST_RATIO <- 1.2

python <- commandArgs(trailingOnly = TRUE)[[1]]
script <- sub("[.]R$", ".py", sub("^--file=", "", grep("^--file=", commandArgs(), value = TRUE)))
set.seed(0)
x <- matrix(runif(3 * N), N)
y <- matrix(runif(3 * N), N)
b <- matrix(runif(N))
data_file <- tempfile()
writeBin(c(t(cbind(x, y, b))), data_file)

# Each starts from R's matrices and ends with one, so all conversions are timed.
operator <- keops_kernel("Sum_Reduction(Exp(-SqDist(x, y) / s) * b, 1)", c("x=Vi(3)", "y=Vj(3)", "b=Vj(1)", "s=Pm(1)"))
products <- list(
  LazyArray = function() exp(-sqdist(rows(x), cols(y)) / 0.5) %*% b,
  LazyTensor = function() sum(exp(-sqdist(Vi(x), Vj(y)) / 0.5) * Vj(b), index = "j"),
  keops_kernel = function() operator(list(x, y, b, 0.5))
)

seconds <- function(product) {
  start <- Sys.time()
  product()
  as.numeric(Sys.time() - start, units = "secs")
}

# The sides take turns, so that all meet the same noise.
one_round <- function(precision) {
  in_python <- scan(text = system2(python, shQuote(c(script, data_file, precision, RUNS)), stdout = TRUE), quiet = TRUE)
  in_r <- vapply(products, function(product) {
    stopifnot(all.equal(sum(product()), in_python[[2]], tolerance = 1e-6))
    median(replicate(RUNS, seconds(product)))
  }, 0)
  c(Python = in_python[[1]], in_r)
}

stopifnot(check_kernfold())
ratios <- sapply(c("float64", "float32"), function(precision) {
  kernfold_options(precision = precision)
  times <- apply(replicate(ROUNDS, one_round(precision)), 1, median)
  writeLines(sprintf("%s %-12s %6.1f ms %5.2f", precision, names(times), 1000 * times, times / times[["Python"]]))
  times / times[["Python"]]
})
if (max(ratios) > MOST_RATIO) {
  message("R took more than ", MOST_RATIO, " times as long as Python.")
  quit(status = 1)
}
