# Setting up the Python side.

is_clone <- function(folder) {
  project <- file.path(folder, "pyproject.toml")
  file.exists(project) && 'name = "kernfold"' %in% readLines(project, warn = FALSE)
}

enclosing_clone <- function(folder = getwd()) {
  while (!is_clone(folder)) {
    if (dirname(folder) == folder) {
      fail("setup", "The working directory is not within a clone of kernfold. Give the path of one as `source`.")
    }
    folder <- dirname(folder)
  }
  folder
}

# Never the bare name: pip would look that up on PyPI, where this project is not.
pip_requirement <- function(source, extras) {
  extras <- if (length(extras)) paste0("[", paste(extras, collapse = ","), "]")
  is_string <- rlang::is_string(source)
  if (is_string && grepl("^[a-z+]+://", source)) return(paste0("kernfold", extras, " @ ", source))
  if (!is_string || !(is_clone(source) || file.exists(source) && grepl("[.](whl|tar[.]gz)$", source))) {
    fail("setup", "`source` must be a clone of kernfold, a wheel, an archive or a URL, not ", shown_value(source), ".")
  }
  paste0(normalizePath(source), extras)
}

run_python <- function(python, args, job) {
  if (system2(python, shQuote(args)) != 0) fail("setup", "Could not ", job, ". The output above says why.")
}

install_kernfold <- function(source = NULL, envname = "r-kernfold", extras = NULL, python = NULL) {
  requirement <- pip_requirement(if (is.null(source)) enclosing_clone() else source, extras)
  if (!reticulate::virtualenv_exists(envname)) {
    if (is.null(python)) python <- reticulate::virtualenv_starter(">=3.11")
    if (is.null(python)) {
      fail("setup", "Found no Python 3.11 or newer. Give one as `python`, or run reticulate::install_python().")
    }
    reticulate::virtualenv_create(envname, python, packages = FALSE)
  }
  python <- reticulate::virtualenv_python(envname)
  run_python(python, c("-m", "pip", "install", "--upgrade", requirement), "install kernfold")
  run_python(python, c("-m", "kernfold", "doctor"), "run a kernel")
  if (reticulate::py_available()) message("Python is running already. Restart R to use the new installation.")
  invisible(python)
}

check_kernfold <- function(verbose = TRUE) {
  fault <- tryCatch(
    if (!isTRUE(all.equal(rowSums(rows(1:2) * cols(3:4)), c(7, 14)))) "A small sum came out wrong.",
    kernfold_error = conditionMessage
  )
  if (verbose) message(if (is.null(fault)) working_setup() else fault)
  is.null(fault)
}

working_setup <- function() {
  sprintf(
    "kernfold works, in %s, with %d CPU thread(s) and %d GPU(s).",
    reticulate::py_config()$python, compute("kf.get_num_threads"), compute("kf.gpu_count")
  )
}
