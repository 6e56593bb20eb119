test_that("a formula keeps the values that it was built from", {
  points <- c(1, 2)
  lazy <- rows(points) * cols(1 + 2)
  points[1] <- 100
  gc()
  expect_same(rowSums(lazy), c(3, 6))
  expect_same(rowSums(rows(points)), c(100, 2))
})

test_that("an object that is changed in place is read again", {
  points <- matrix(c(1, 2))
  before <- rows(points)
  # ctypes writes through reticulate's view, as compiled code would.
  view <- reticulate::r_to_py(points)
  zero <- reticulate::import("ctypes", convert = FALSE)$memset
  zero(view$ctypes$data_as(reticulate::import("ctypes")$c_void_p), 0L, 8L)
  expect_identical(c(points), c(0, 2))
  expect_same(c(sum(before), sum(rows(points))), c(3, 2))
})

test_that("copies are freed with their formulas", {
  count <- function() {
    gc()
    reticulate::import("gc")$collect()
    reticulate::py_len(reticulate::import("kernfold_r", convert = FALSE)$`_copies`)
  }
  sum(rows(1))
  before <- count()
  formulas <- lapply(1:20, function(k) rows(runif(3))^2)
  expect_identical(count(), before + 20L)
  expect_length(lapply(formulas, sum), 20)
  rm(formulas)
  expect_identical(count(), before)
})

test_that("the precision is that in force at the reduction, for a formula of any depth", {
  deep <- rows(1 + 1e-10)
  for (k in 1:2000) deep <- -deep
  tensor <- Vi(1 + 1e-10)
  results <- function() c(deep %*% 1, tensor %*% Vj(1), sum(ifelse(deep > 0, 1 + 1e-10, 0)))
  expect_identical(results(), rep(1 + 1e-10, 3))
  before <- kernfold_options(precision = "float32")
  expect_identical(results(), rep(1, 3))
  kernfold_options(before)
  expect_identical(results(), rep(1 + 1e-10, 3))
})

test_that("formulas and operators are saved, and read by another process", {
  file <- withr::local_tempfile()
  op <- keops_kernel("Sum_Reduction(x * y, 1)", c("x=Vi(1)", "y=Vj(1)"))
  saveRDS(list(rows(1:2) * cols(3:4), Vi(1:2) * Vj(3:4), op), file)
  output <- run_r(c(
    "library(kernfold, warn.conflicts = FALSE)",
    sprintf("saved <- readRDS(%s)", deparse(file)),
    'cat(rowSums(saved[[1]]), sum(saved[[2]], "j"), saved[[3]](list(1:2, 3:4)))'
  ))
  expect_identical(output, "7 14 7 14 7 14")
})

test_that("a forked worker computes after its parent has used threads", {
  skip_on_os("windows")
  withr::local_options(kernfold.threads = 2)
  K <- exp(-sqdist(rows(runif(4000)), cols(runif(4000))))
  expected <- rowSums(K)
  worker <- parallel::mcparallel(rowSums(K))
  found <- parallel::mccollect(worker, wait = FALSE, timeout = 60)
  if (is.null(found)) tools::pskill(worker$pid, tools::SIGKILL)
  expect_identical(found[[1]], expected)
})

test_that("Python's errors are conditions with its message alone", {
  error <- expect_error(knn(x, y, metric = "eucledian"), "euclidean", class = "kernfold_value_error")
  expect_identical(class(error)[-1], c("kernfold_python_error", "kernfold_error", "error", "condition"))
  expect_identical(error$python_type, "ValueError")
  expect_no_match(conditionMessage(error), "Traceback|py_last_error|ValueError")
  expect_error(floor(rows(1i)), class = "kernfold_type_error")
  expect_same(sum(rows(1:3)), 6)
})

test_that("Python's warnings are R's", {
  expect_warning(solve(Vi(c(1, 1)) * Vj(c(1, 1)), c(1, -1), alpha = 0), class = "kernfold_warning")
})

test_that("settings are checked and restored", {
  withr::local_options(kernfold.threads = NULL, kernfold.verbose = NULL)
  expect_identical(kernfold_options(threads = 1), list(threads = NULL))
  expect_message(check_kernfold(), "1 CPU thread")
  expect_error(kernfold_options(precison = "float32"), "precision", class = "kernfold_value_error")
  expect_error(kernfold_options(threads = 0), class = "kernfold_value_error")
  kernfold_options(verbose = TRUE)
  expect_message(sum(rows(1)), "sum in float64 on cpu")
  withr::local_options(kernfold.precision = "half")
  expect_error(rows(1), "kernfold.precision", class = "kernfold_value_error")
})

test_that("the device setting reaches every reduction", {
  has_gpu <- reticulate::import("kernfold")$gpu_count() > 0
  K <- exp(-sqdist(rows(y), cols(y)))
  calls <- expression(rowSums(K), K %*% b, kmin(K, 2), solve(K, b, 1), as.matrix(K), sum(Vi(x) * Vj(y), "j"))
  expected <- lapply(calls, eval, environment())
  withr::local_options(kernfold.device = "cuda")
  for (k in seq_along(calls)) {
    if (has_gpu) {
      expect_equal(eval(calls[[k]]), expected[[k]], tolerance = 1e-6)
    } else {
      expect_error(eval(calls[[k]]), class = "kernfold_cuda_error")
    }
  }
})
