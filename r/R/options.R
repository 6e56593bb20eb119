# The settings, which are R options with the prefix "kernfold.".

choice <- function(...) function(x, what) one_of(x, what, c(...))

optional <- function(check) function(x, what) if (!is.null(x)) check(x, what)

SETTINGS <- list(
  precision = list(default = "float64", check = choice("float64", "float32")),
  device = list(default = "cpu", check = choice("cpu", "cuda")),
  device_id = list(default = -1L, check = function(x, what) whole_number(x, what, -1)),
  threads = list(default = NULL, check = optional(function(x, what) whole_number(x, what, 1))),
  keops_index_base = list(default = NULL, check = optional(choice(1L, 0L))),
  verbose = list(default = FALSE, check = choice(FALSE, TRUE))
)

setting <- function(name) {
  value <- getOption(paste0("kernfold.", name))
  if (is.null(value)) SETTINGS[[name]]$default else SETTINGS[[name]]$check(value, paste0("The option kernfold.", name))
}

kernfold_options <- function(...) {
  given <- list(...)
  if (length(given) == 1 && is.null(names(given)) && is.list(given[[1]])) given <- given[[1]]
  before <- sapply(names(SETTINGS), setting, simplify = FALSE)
  if (!length(given)) return(before)
  for (name in rlang::names2(given)) {
    one_of(name, "The name of a setting", names(SETTINGS))
    if (!is.null(given[[name]])) given[[name]] <- SETTINGS[[name]]$check(given[[name]], name)
  }
  options(stats::setNames(given, paste0("kernfold.", names(given))))
  invisible(before[names(given)])
}

# As compute(), for a call that visits the pairs and takes `device`.
compute_on_device <- function(name, ..., keywords = list()) {
  device <- if (setting("device") == "cuda") paste0("cuda:", max(0L, setting("device_id")))
  report(sub(".*[.]", "", name))
  compute(name, ..., device = device, keywords = keywords)
}

report <- function(job) {
  if (setting("verbose")) message("kernfold: ", job, " in ", setting("precision"), " on ", setting("device"))
}
