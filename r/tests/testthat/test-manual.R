test_that("the code in docs/r.md runs", {
  # The page is no part of the package. tools/platforms/r.sh says where it is.
  page <- Sys.getenv("KERNFOLD_R_MANUAL", test_path("..", "..", "..", "docs", "r.md"))
  skip_if_not(file.exists(page), "docs/r.md was not found")
  text <- paste(readLines(page), collapse = "\n")
  blocks <- regmatches(text, gregexpr("(?s)(?<=```r\n).*?(?=```)", text, perl = TRUE))[[1]]
  expect_gt(length(blocks), 3)
  scope <- new.env(parent = globalenv())
  for (block in blocks) expect_no_error(capture.output(eval(parse(text = block), scope)))
})
