\name{kernfold_options}
\alias{kernfold_options}
\title{Settings}
\description{
Reads or changes the settings. Each is also an R option with the prefix \code{kernfold.}, as in
\code{options(kernfold.precision = "float32")}. They are read when a result is computed, so they also hold for formulas
that were built earlier.
}
\usage{kernfold_options(...)}
\arguments{
  \item{...}{Settings by name, or one list of them. \code{NULL} restores a default.
  \describe{
    \item{\code{precision}}{\code{"float64"}, the default, or \code{"float32"}, which is faster. Results are doubles in both.}
    \item{\code{device}}{\code{"cpu"}, the default, or \code{"cuda"}.}
    \item{\code{device_id}}{The GPU, from 0. The default, -1, is the first.}
    \item{\code{threads}}{The number of CPU threads; by default all cores. A forked worker uses one.}
    \item{\code{keops_index_base}}{1 or 0: the index of the first point in the results of a \code{\link{LazyTensor}} or a
      \code{\link{keops_kernel}}. If it is not set, it is 1, and a message says so once.}
    \item{\code{verbose}}{Whether each reduction gives a message.}
  }}
}
\value{Without arguments, all settings. Otherwise the earlier values of those that were given, invisibly.}
\examples{
before <- kernfold_options(precision = "float32")
print(sum(rows(0.1)), digits = 12)
kernfold_options(before)
}
