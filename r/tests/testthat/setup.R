withr::local_options(kernfold.keops_index_base = 1, .local_envir = teardown_env())
