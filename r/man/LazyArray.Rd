\name{LazyArray}
\alias{LazyArray}
\alias{rows}
\alias{cols}
\alias{parameter}
\alias{as_lazy}
\alias{row_index}
\alias{col_index}
\alias{is.LazyArray}
\alias{[.LazyArray}
\title{Lazy Arrays}
\description{
A \code{LazyArray} is an array with a row for each point of one set, a column for each point of another, and any further
axes for the value of a pair. It is never stored: only its \link[=reductions]{reductions} and
\link[=algebra]{products} are computed.
}
\usage{
rows(x)
cols(x)
parameter(x)
as_lazy(x)
row_index(n)
col_index(n)
is.LazyArray(x)
}
\arguments{
  \item{x}{A numeric, logical or complex vector, matrix, array or data frame. For \code{rows} and \code{cols}, its first
    axis runs over the points. It is copied, and \code{NA} becomes \code{NaN}.}
  \item{n}{The number of rows or columns.}
}
\details{
\code{rows} of an M x D matrix is M x 1 x D, and \code{cols} of an N x D matrix is 1 x N x D. A vector gives M x 1 or
1 x N. \code{parameter} is the same for all pairs: 1 x 1, then the extents of \code{x}. \code{as_lazy} keeps the extents of
\code{x}. \code{row_index} and \code{col_index} count from 1.

Operands line up from the left, and an extent of 1 repeats. A plain vector has one value for each row, as R recycles it.
A plain matrix or array may not add rows or columns.

All operators and the \link[=elementwise]{elementwise functions} work, as do \code{dim}, \code{dimnames}, \code{length},
\code{t} and \code{aperm}. A comparison with \code{NaN} is \code{FALSE}, or \code{TRUE} for \code{!=}, and never \code{NA}.
\code{as.matrix}, \code{as.array} and \code{as.numeric} compute every value.

Subscripts work as on an array, but may not be \code{NA} or out of bounds. The result stays lazy unless the rows or the
columns are dropped, or there is a single subscript. \code{diag} gives a vector.
}
\value{A \code{LazyArray}. \code{is.LazyArray} gives \code{TRUE} or \code{FALSE}.}
\examples{
d <- rows(iris[1:4]) - cols(iris[1:4])
d2 <- rowSums(d^2, dims = 2)
d2
as.matrix(d2[1:3, -(5:150)])
others <- ifelse(row_index(150) == col_index(150), Inf, d2)
mean(iris$Species[argmin(others, "j")] == iris$Species)
}
