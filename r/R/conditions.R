# Errors and warnings, with the same classes whichever side finds the fault.

ERROR_CLASSES <- c(
  ValueError = "value", NameError = "value", TypeError = "type", IndexError = "index", MemoryError = "memory",
  ConvergenceError = "convergence", CudaUnavailableError = "cuda"
)

# `...` is pasted into the message.
fail <- function(kind, ..., fields = list()) {
  classes <- c(sprintf("kernfold_%s_error", kind), "kernfold_error", "error", "condition")
  stop(structure(c(list(message = paste0(...), call = NULL), fields), class = classes))
}

raise_python_error <- function(error) {
  kinds <- ERROR_CLASSES[intersect(error$types, names(ERROR_CLASSES))]
  message <- sub("The error's .x is the best result, .*", "The condition's $x is the best result.", error$message)
  fields <- c(list(python_type = error$types[[1]], x = error$x), error$info)
  fail(unique(c(kinds, "python")), if (nzchar(message)) message else error$types[[1]], fields = fields)
}

raise_python_warning <- function(message) {
  warning(warningCondition(message, class = "kernfold_warning"))
}

# A method must take the `...` of its generic, which would swallow a misspelt argument.
refuse_extra <- function(...) {
  if (...length()) {
    named <- Filter(nzchar, ...names())
    fail("type", "Unused argument", if (length(named)) paste0(": ", toString(named)), ".")
  }
}

shown_dim <- function(extents) paste(format(extents, scientific = FALSE, trim = TRUE), collapse = " x ")

shown_value <- function(x) {
  if (is.null(x) || is.atomic(x) && !is.object(x) && length(x) <= 4) deparse1(x) else paste("a", class(x)[[1]])
}
