# The one way into Python.

session <- new.env(parent = emptyenv())

.onLoad <- function(libname, pkgname) {
  # Tells handles of this process from those that were saved by another.
  session$id <- paste(Sys.getpid(), format(Sys.time(), "%s %OS6"))
}

# Runs `code` without reticulate's last resort, which downloads a Python that would not have kernfold.
without_managed_python <- function(code) {
  if (!nzchar(Sys.getenv("RETICULATE_USE_MANAGED_VENV"))) {
    Sys.setenv(RETICULATE_USE_MANAGED_VENV = "no")
    on.exit(Sys.unsetenv("RETICULATE_USE_MANAGED_VENV"))
  }
  code
}

load_bridge <- function() {
  # Asking for the module is what leads reticulate to the environment "r-kernfold".
  withCallingHandlers(without_managed_python(reticulate::import("kernfold")), warning = function(condition) {
    # reticulate takes any folder with a pyproject.toml, such as the clone, for a Poetry project.
    if (grepl("Poetry", conditionMessage(condition), fixed = TRUE)) invokeRestart("muffleWarning")
  })
  reticulate::import_from_path("kernfold_r", system.file("python", package = "kernfold"))$invoke
}

explain_missing_python <- function(error) {
  python <- if (reticulate::py_available()) reticulate::py_config()$python else "any Python"
  fail(
    "setup", "Cannot load kernfold from ", python, ": ", sub("\n.*", "", conditionMessage(error)), "\n",
    "Run install_kernfold() in a clone of kernfold, then restart R. ",
    "Or set RETICULATE_PYTHON to a Python that has it."
  )
}

# Calls a function by its name in inst/python/kernfold_r.py. Nodes among the arguments must be fresh.
call_python <- function(name, args, keywords) {
  if (is.null(session$invoke)) {
    session$invoke <- tryCatch(load_bridge(), error = explain_missing_python)
  }
  outcome <- session$invoke(name, handles(unname(args)), handles(keywords), setting("precision"), setting("threads"))
  for (message in outcome$warnings) raise_python_warning(message)
  if (!is.null(outcome$error)) raise_python_error(outcome$error)
  outcome$value
}

handles <- function(value) {
  if (is_node(value)) value[["handle"]] else if (is.list(value)) lapply(value, handles) else value
}

# The R value that `name` gives. Named arguments are keywords.
compute <- function(name, ..., keywords = list()) {
  call <- split_call(list(...), keywords)
  refresh(nodes_in(call))
  call_python(name, call$args, call$keywords)
}

# Keywords that are NULL are left to Python's defaults.
split_call <- function(given, keywords) {
  is_keyword <- nzchar(rlang::names2(given))
  list(args = given[!is_keyword], keywords = Filter(Negate(is.null), c(given[is_keyword], keywords)))
}
