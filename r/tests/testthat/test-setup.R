test_that("pip is given a path or a URL, never a name", {
  clone <- withr::local_tempdir()
  writeLines(c("[project]", 'name = "kernfold"'), file.path(clone, "pyproject.toml"))
  dir.create(file.path(clone, "r"))
  expect_identical(enclosing_clone(file.path(clone, "r")), clone)
  expect_identical(pip_requirement(clone, "cuda13"), paste0(normalizePath(clone), "[cuda13]"))
  expect_identical(pip_requirement("git+file:///clone", NULL), "kernfold @ git+file:///clone")
  for (source in list("kernfold", tempdir(), 1)) expect_error(install_kernfold(source), class = "kernfold_setup_error")
  withr::local_dir(tempdir())
  expect_error(install_kernfold(), "not within a clone", class = "kernfold_setup_error")
})

test_that("a Python without kernfold gives the remedy", {
  expect_true(check_kernfold(verbose = FALSE))
  bare <- withr::local_tempdir()
  system2(reticulate::py_config()$python, shQuote(c("-m", "venv", "--without-pip", bare)))
  python <- file.path(bare, if (.Platform$OS.type == "windows") "Scripts/python.exe" else "bin/python")
  output <- run_r(
    'cat(kernfold::check_kernfold(), tryCatch(kernfold::rows(1), kernfold_setup_error = function(error) "refused"))',
    c(RETICULATE_PYTHON = python, PYTHONPATH = NA, PYTHON_SESSION_INITIALIZED = NA, R_SESSION_INITIALIZED = NA)
  )
  expect_match(output, "Run install_kernfold()", fixed = TRUE, all = FALSE)
  expect_identical(output[[length(output)]], "FALSE refused")
})
