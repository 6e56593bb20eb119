# Gradients of reductions. That of a sum is another sum, and the others are first written as sums.

other_index <- function(index) setdiff(c("i", "j"), index)

# The result of a job, as a constant along the index that it keeps.
kept <- function(job) tensor_variable(raw_result(job), other_index(job$index))

with_reduction <- function(job, reduction) new_job(reduction, job$f, job$index)

weighted <- function(x, weight) if (is.null(weight)) x else x * weight

# The formula where it is chosen, and 0 elsewhere. Each position is given in two digits, which float32 holds exactly.
chosen_terms <- function(job) {
  digits <- function(positions, index) lapply(list(positions %/% 4096, positions %% 4096), tensor_variable, index)
  chosen <- digits(raw_result(with_reduction(job, paste0("Arg", job$reduction))), other_index(job$index))
  own <- digits(seq_len(dim(job$f)[[keops_axis(job$index) + 1]]) - 1, job$index)
  ifelse(-abs(own[[1]] - chosen[[1]]) - abs(own[[2]] - chosen[[2]]), job$f, 0)
}

# For each reduction, terms whose sum has the same first derivative.
AS_SUM <- list(
  Sum = function(job) job$f,
  LogSumExp = function(job) weighted(exp(job$f - kept(job)), job$weight),
  SumSoftMaxWeight = function(job) exp(job$f - kept(with_reduction(job, "LogSumExp"))) * (job$weight - kept(job)),
  Min = chosen_terms,
  Max = chosen_terms
)
AS_SUM$LogSumExpWeight <- AS_SUM$LogSumExp

need_gradient <- function(job) {
  if (isTRUE(job$is_last_gradient)) fail("value", "Only a sum has gradients of its gradients.")
  if (!job$reduction %in% names(AS_SUM)) {
    fail("value", job$reduction, " has no gradient. These have one: ", toString(names(AS_SUM)), ".")
  }
}

# The job that pulls `gradin` back to `variable`. Its result has that variable's shape.
gradient_job <- function(job, variable, gradin) {
  need_gradient(job)
  terms <- tensor_method("grad", AS_SUM[[job$reduction]](job), variable, gradin)
  is_total <- is.na(variable[["index"]])
  gradient <- new_job("Sum", terms, if (is_total) job$index else other_index(variable[["index"]]))
  c(gradient, is_total = is_total, is_last_gradient = job$reduction != "Sum")
}

grad.LazyTensor <- function(f, gradin, opstr, var, index, ...) {
  refuse_extra(...)
  variables <- variables_of(f)
  at <- if (!is.LazyTensor(var)) {
    whole_number(var, "`var`", 0) + 1
  } else if (is_variable(var)) {
    match(variable_key(var), vapply(variables, variable_key, ""))
  }
  if (!isTRUE(at <= length(variables))) {
    fail("value", "`var` must be one of the formula's ", length(variables), " variables, or its position from 0.")
  }
  run_job(gradient_job(new_job(opstr, f, index), variables[[at]], gradin))
}
