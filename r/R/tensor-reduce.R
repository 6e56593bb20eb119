# Reductions of a LazyTensor. A job is one that has not run yet: a list of KeOps's name for the `reduction`, the
# formula `f`, the `index` that is reduced, and any `weight` or `k`.

# RKeOps's name for each, and KeOps's.
REDUCTIONS <- c(
  sum = "Sum", min = "Min", max = "Max", argmin = "ArgMin", argmax = "ArgMax",
  min_argmin = "Min_ArgMin", max_argmax = "Max_ArgMax", Kmin = "KMin", argKmin = "ArgKMin",
  Kmin_argKmin = "KMin_ArgKMin", logsumexp = "LogSumExp", sumsoftmaxweight = "SumSoftMaxWeight"
)

takes_k <- function(reduction) grepl("KMin", reduction, fixed = TRUE)

# `option` is the K or the weight.
new_job <- function(reduction, f, index, option = NULL) {
  if (!rlang::is_string(reduction)) fail("type", "A reduction is named by a string, not ", shown_value(reduction), ".")
  need_tensor(f, reduction)
  job <- list(reduction = reduction, f = f, index = one_of(index, "`index`", c("i", "j")))
  if (takes_k(reduction)) return(c(job, k = whole_number(option, "`K`", 1)))
  c(job, if (!is.null(option)) list(weight = as_tensor(option)))
}

keops_device <- function() {
  if (setting("device") == "cpu") return(list(backend = "CPU"))
  if (!compute("kf.gpu_count")) fail("cuda", "No GPU can be used. `kernfold doctor` says why. Call rkeops_use_cpu().")
  list(backend = "GPU", device_id = setting("device_id"))
}

# As Python gives it, so with indices from 0.
raw_result <- function(job, ...) {
  report(job$reduction)
  axis <- keops_axis(job$index)
  compute(".reduction", job$f, job$reduction, job$weight, job[["k"]], axis, ..., keywords = keops_device())
}

keops_index_base <- function() {
  base <- setting("keops_index_base")
  if (!is.null(base)) return(base)
  rlang::inform(
    "Indices of points count from 1. For an RKeOps script that adds 1, set kernfold_options(keops_index_base = 0).",
    class = "kernfold_index_base", .frequency = "once", .frequency_id = "kernfold_index_base"
  )
  1L
}

# RKeOps holds a complex number as two adjacent columns.
as_real_columns <- function(z) {
  if (is.complex(z)) matrix(rbind(Re(z), Im(z)), nrow(z), 2 * ncol(z)) else z
}

run_job <- function(job, ...) {
  result <- raw_result(job, ...)
  if (is.list(result)) return(list(values = result[[1]], indices = as_indices(result[[2]], keops_index_base())))
  if (startsWith(job$reduction, "Arg")) return(as_indices(result, keops_index_base()))
  as_real_columns(if (isTRUE(job$is_total)) t(base::colSums(result)) else result)
}

reduction.LazyTensor <- function(x, opstr, index, opt_arg = NULL) run_job(new_job(opstr, x, index, opt_arg))

# The function of a reduction, with the arguments that RKeOps gives it.
reduction_function <- function(reduction) {
  if (takes_k(reduction)) {
    function(x, K, index) reduction.LazyTensor(x, reduction, index, K)
  } else if (reduction == "LogSumExp") {
    function(x, index, weight = NULL) reduction.LazyTensor(x, reduction, index, weight)
  } else if (reduction == "SumSoftMaxWeight") {
    function(x, index, weight) reduction.LazyTensor(x, reduction, index, weight)
  } else {
    function(x, index) reduction.LazyTensor(x, reduction, index)
  }
}

for (name in names(REDUCTIONS)) {
  assign(paste0(name, "_reduction"), reduction_function(REDUCTIONS[[name]]))
  # The others also serve a LazyArray, or work without an index.
  if (!name %in% c("sum", "min", "max", "argmin", "argmax", "logsumexp")) assign(name, get(paste0(name, "_reduction")))
}

rm(name)

# Over `index`, or without one over the vector of each pair.
fold_tensor <- function(name, x, index) {
  if (is_absent(index)) tensor_method(name, x) else reduction.LazyTensor(x, REDUCTIONS[[name]], index)
}

summarise_tensor <- function(name, operands, index, na.rm) {
  if (!name %in% names(REDUCTIONS)) refuse_function(name, "LazyTensor")
  if (na.rm) fail("value", "A LazyTensor does not take `na.rm`. A LazyArray does.")
  if (length(operands) > 1 + is.null(index)) fail("type", name, "() takes one LazyTensor and an index.")
  fold_tensor(name, operands[[1]], if (length(operands) == 2) operands[[2]] else index)
}

# A plain factor holds one row for each point that is summed over.
tensor_product <- function(x, y) {
  if (!is_lazy(x)) return(t(sum(y * tensor_variable(if (is.null(dim(x))) x else t(x), "i"), "i")))
  sum(as_tensor(x) * (if (is_lazy(y)) y else tensor_variable(y, "j")), "j")
}

solve.LazyTensor <- function(a, b, alpha = 1e-10, eps = 1e-6, ...) {
  refuse_extra(...)
  rhs <- if (is_lazy(b)) as_tensor(b) else tensor_variable(b, "i")
  report("Solve")
  as_real_columns(compute(".solve", a, rhs, alpha = alpha, eps = eps, keywords = keops_device()))
}
