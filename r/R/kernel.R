# Operators made from formula strings. A kernel is a list of the `formula` and `args` as given, the `variables`, the
# `sum_scheme`, `job_of`, which makes the job from named LazyTensors, and the `gradients` taken since.

keops_kernel <- function(formula, args, sum_scheme = "auto", use_fast_math = TRUE) {
  if (!rlang::is_string(formula) || !is.character(args) || anyNA(args)) {
    fail("type", "`formula` must be one string, and `args` a character vector.")
  }
  parsed <- parse_variables(without_spaces(formula), args)
  kernel_function(list(
    formula = formula, args = args, variables = parsed$variables, job_of = parse_job(parsed$formula),
    sum_scheme = one_of(sum_scheme, "`sum_scheme`", c("auto", "direct_sum", "block_sum", "kahan_scheme"))
  ))
}

keops_grad <- function(operator, var) {
  if (!inherits(operator, "keops_kernel")) fail("type", "`operator` must come from keops_kernel() or keops_grad().")
  kernel <- environment(operator)$kernel
  variables <- kernel$variables
  if (!is.character(var)) {
    position <- one_of(var, "The position `var`", seq_len(input_count(kernel)) - 1) + 1
    var <- Find(function(variable) variable$position == position, variables)$name
  }
  var <- one_of(var, "`var`", names(variables))
  job <- trial_job(kernel)
  need_gradient(job)
  name <- make.unique(c(names(variables), "eta"), "")[[length(variables) + 1]]
  eta <- list(
    name = name, index = if (isTRUE(job$is_total)) NA else other_index(job$index),
    dim = max(get_inner_dim(job$f), if (!is.null(job$weight)) get_inner_dim(job$weight)),
    position = input_count(kernel) + 1L, fallback_index = variables[[var]]$index
  )
  kernel$variables[[name]] <- eta
  kernel$gradients <- c(kernel$gradients, list(c(var, name)))
  kernel$formula <- sprintf("Grad(%s, %s, %s)", kernel$formula, var, name)
  kind <- names(KINDS_OF_VARIABLE)[match(eta$index, KINDS_OF_VARIABLE)]
  kernel$args <- c(kernel$args, sprintf("%s=%s(%d,%d)", name, kind, eta$position - 1L, eta$dim))
  kernel_function(kernel)
}

input_count <- function(kernel) max(0L, vapply(kernel$variables, `[[`, 0L, "position"))

kernel_function <- function(kernel) {
  # A fault in the formula shows here, not at the first call.
  trial_job(kernel)
  operator <- function(input = NULL, inner_dim = "col") {
    if (is.null(input)) return(kernel[c("formula", "args", "sum_scheme")])
    is_by_row <- one_of(inner_dim, "`inner_dim`", c("col", "row", "1", "0")) %in% c("row", "0")
    run_job(kernel_job(kernel, ordered_input(kernel, input), is_by_row), sum_scheme = kernel$sum_scheme)
  }
  structure(operator, class = c("keops_kernel", "function"))
}

print.keops_kernel <- function(x, ...) {
  writeLines(paste0("<keops_kernel ", x()$formula, " of ", toString(x()$args), ">"))
  invisible(x)
}

ordered_input <- function(kernel, input) {
  count <- input_count(kernel)
  expected <- names(kernel$variables)[match(seq_len(count), vapply(kernel$variables, `[[`, 0L, "position"))]
  if (!is.list(input) || is.data.frame(input) || length(input) != count) {
    fail("value", "The operator takes a list of ", count, " input(s): ", toString(expected), ".")
  }
  given <- rlang::names2(input)
  named <- given[nzchar(given)]
  if (!all(named %in% expected) || anyDuplicated(named)) {
    fail("value", "The inputs are named ", toString(named), ", but the formula has ", toString(expected), ".")
  }
  # As in a call, those without names take the places that are left.
  given[!nzchar(given)] <- setdiff(expected, named)
  input[match(expected, given)]
}

# With one point to a row.
variable_data <- function(variable, x, is_by_row) {
  what <- paste0("The input `", variable$name, "`")
  data <- plain_matrix(x, what)
  if (is_by_row && !is.null(dim(x))) data <- t(data)
  data <- as_real_columns(data)
  if (is.na(variable$index) || is.null(dim(x)) && ncol(data) < variable$dim) data <- t(as.vector(t(data)))
  if (ncol(data) != variable$dim) {
    fail(
      "value", what, " is declared with the inner dimension ", variable$dim, ", but has ", ncol(data), ". ",
      "Check the order of the inputs, and `inner_dim`."
    )
  }
  data
}

kernel_job <- function(kernel, input, is_by_row = FALSE) {
  tensors <- list()
  counts <- list()
  for (variable in kernel$variables) {
    data <- variable_data(variable, input[[variable$position]], is_by_row)
    index <- variable$index
    if (!is.na(index)) {
      # RKeOps's manual gives `eta` a row for each row of the variable, even where the result has other rows.
      if (isTRUE(nrow(data) != counts[[index]]) && !is_absent(variable$fallback_index)) {
        index <- variable$fallback_index
      }
      if (is.null(counts[[index]])) counts[[index]] <- nrow(data)
    }
    # Each has its own copy, so that one matrix given twice is two variables.
    tensors[[variable$name]] <- tensor_variable(data, index)
  }
  job <- kernel$job_of(tensors)
  for (names in kernel$gradients) job <- gradient_job(job, tensors[[names[[1]]]], tensors[[names[[2]]]])
  job
}

# The job on one point of each set.
trial_job <- function(kernel) {
  input <- list()
  for (variable in kernel$variables) input[[variable$position]] <- matrix(1, 1, variable$dim)
  job <- kernel_job(kernel, input)
  # A reduction that is not called is checked, and nothing is compiled.
  new_node(".reduction", job$f, job$reduction, job$weight, job[["k"]], 0L, call = FALSE, sum_scheme = kernel$sum_scheme)
  job
}
