# RKeOps's functions for options, set-up and the cache, on kernfold's settings.

# For each of its options, the setting that it stands for, and any values that differ in name.
RKEOPS_OPTIONS <- list(
  backend = list(setting = "device", values = c(CPU = "cpu", GPU = "cuda")),
  device_id = list(setting = "device_id"),
  precision = list(
    setting = "precision", values = c(float32 = "float32", float64 = "float64", float = "float32", double = "float64")
  ),
  verbosity = list(setting = "verbose"),
  debug = list(),
  # Version 1 had these two.
  tagCpuGpu = list(setting = "device", values = c("0" = "cpu", "1" = "cuda")),
  use_cuda_if_possible = list()
)

def_rkeops_options <- function(backend = "CPU", device_id = -1, precision = "float64", verbosity = FALSE,
                               debug = FALSE) {
  structure(as.list(environment())[names(formals())], class = "rkeops_options")
}

set_rkeops_options <- function(input = NULL) {
  if (is.null(input)) input <- def_rkeops_options()
  if (!is.list(input)) fail("type", "`input` must be a named list of options, not ", shown_value(input), ".")
  settings <- list()
  for (name in rlang::names2(input)) {
    option <- RKEOPS_OPTIONS[[one_of(name, "The name of an option", names(RKEOPS_OPTIONS))]]
    value <- input[[name]]
    if (!is.null(option$values)) value <- option$values[[one_of(value, name, names(option$values))]]
    if (!is.null(option$setting)) settings[[option$setting]] <- value
  }
  if (length(settings)) kernfold_options(settings)
  invisible()
}

get_rkeops_options <- function(option = NULL) {
  current <- def_rkeops_options(
    if (setting("device") == "cpu") "CPU" else "GPU", setting("device_id"), setting("precision"), setting("verbose")
  )
  for (name in option) one_of(name, "`option`", names(current))
  if (is.null(option)) current else if (length(option) == 1) current[[option]] else current[option]
}

set_rkeops_option <- function(option, value) set_rkeops_options(stats::setNames(list(value), option))

get_rkeops_option <- function(option) get_rkeops_options(option)

setting_to <- function(...) {
  input <- list(...)
  function() set_rkeops_options(input)
}

rkeops_use_float32 <- compile4float32 <- setting_to(precision = "float32")

rkeops_use_float64 <- compile4float64 <- setting_to(precision = "float64")

rkeops_enable_verbosity <- setting_to(verbosity = TRUE)

rkeops_disable_verbosity <- setting_to(verbosity = FALSE)

compile4gpu <- setting_to(use_cuda_if_possible = 1)

compile4cpu <- setting_to(backend = "CPU")

rkeops_use_gpu <- use_gpu <- function(device = -1) set_rkeops_options(list(backend = "GPU", device_id = device))

rkeops_use_cpu <- use_cpu <- function(ncore = NULL) {
  kernfold_options(device = "cpu", threads = if (!is.null(ncore) && whole_number(ncore, "`ncore`", 0) > 0) ncore)
  invisible()
}

check_rkeops <- function(verbose = TRUE) check_kernfold(verbose)

install_rkeops <- function(envname = NULL, ...) {
  if (!check_kernfold(verbose = FALSE)) install_kernfold(envname = if (is.null(envname)) "r-kernfold" else envname)
  invisible()
}

get_rkeops_cache_dir <- get_rkeops_build_dir <- function() compute("kf.get_cache_dir")

set_rkeops_cache_dir <- function(cache_dir = NULL, verbose = TRUE) {
  compute("kf.set_cache_dir", if (!is.null(cache_dir)) path.expand(cache_dir))
  if (verbose) message("Compiled kernels are kept in ", get_rkeops_cache_dir(), ".")
  invisible()
}

stat_rkeops_cache_dir <- function(verbose = TRUE, ...) {
  folder <- get_rkeops_cache_dir()
  bytes <- sum(file.size(list.files(folder, recursive = TRUE, full.names = TRUE)))
  size <- format(structure(bytes, class = "object_size"), units = "auto")
  if (verbose) message("Compiled kernels take ", size, " in ", folder, ".")
  invisible(size)
}

clean_rkeops <- function(...) {
  compute("kf.clear_cache")
  invisible()
}
