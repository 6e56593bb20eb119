\name{reductions}
\alias{reductions}
\alias{logsumexp}
\alias{softmax}
\alias{argmin}
\alias{argmax}
\alias{kmin}
\alias{kmax}
\alias{mean.kernfold_lazy}
\title{Reductions of a Lazy Array}
\description{
\code{sum}, \code{prod}, \code{min}, \code{max}, \code{any}, \code{all} and \code{mean} reduce a whole \link{LazyArray}, as
in base R, or with \code{index} some of its axes. They take \code{na.rm}. \code{range} reduces the whole.
See also \code{\link[=masks]{rowSums}}.
}
\usage{
\method{mean}{kernfold_lazy}(x, index = NULL, na.rm = FALSE, ...)
logsumexp(x, index = NULL, weight = NULL)
softmax(x, index = "j")
argmin(x, index = NULL)
argmax(x, index = NULL)
kmin(x, k, index = "j")
kmax(x, k, index = "j")
}
\arguments{
  \item{x}{A \code{LazyArray}. \code{logsumexp}, \code{argmin} and \code{argmax} also take a
    \link[=tensor-reductions]{LazyTensor}.}
  \item{index}{What is reduced away: \code{"i"} for the rows, \code{"j"} for the columns, \code{"value"} for all further
    axes, several of those, or the numbers of axes. \code{NULL} is all. \code{argmin} and \code{argmax} take one axis or
    \code{NULL}, and \code{kmin} and \code{kmax} take \code{"i"} or \code{"j"}.}
  \item{na.rm}{Whether to leave out \code{NaN}.}
  \item{weight}{The result is then \code{log(sum(weight * exp(x)))}. A plain vector lies along the summed axis.}
  \item{k}{How many to keep.}
  \item{...}{Not used.}
}
\value{
An R vector, matrix or array if the rows or the columns are reduced, and else a \code{LazyArray}. \code{softmax} is lazy, and
\code{softmax(x) \%*\% v} takes one stable pass.

\code{argmin} and \code{argmax} count from 1 and skip \code{NaN}, as \code{which.min} does. A row or column of only
\code{NaN} gives \code{NA}.

\code{kmin} and \code{kmax} give a list of \code{values} and \code{indices}, with a row for each point that remains and
\code{k} columns. The best come first, ties go to the lowest index, and \code{NaN} comes last.
}
\examples{
x <- matrix(runif(10), 5)
y <- matrix(runif(200), 100)
d2 <- sqdist(rows(x), cols(y))
min(d2, index = "j")
logsumexp(-d2 / 0.01, "j")
softmax(-d2 / 0.01) \%*\% y
kmin(d2, 3)$indices
}
