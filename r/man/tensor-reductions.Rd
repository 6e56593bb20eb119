\name{tensor-reductions}
\alias{tensor-reductions}
\alias{reduction.LazyTensor}
\alias{solve.LazyTensor}
\alias{min_argmin}
\alias{max_argmax}
\alias{Kmin}
\alias{argKmin}
\alias{Kmin_argKmin}
\alias{sumsoftmaxweight}
\alias{sum_reduction}
\alias{min_reduction}
\alias{max_reduction}
\alias{argmin_reduction}
\alias{argmax_reduction}
\alias{min_argmin_reduction}
\alias{max_argmax_reduction}
\alias{Kmin_reduction}
\alias{argKmin_reduction}
\alias{Kmin_argKmin_reduction}
\alias{logsumexp_reduction}
\alias{sumsoftmaxweight_reduction}
\title{Reductions of a LazyTensor}
\description{
\code{sum}, \code{min}, \code{max}, \code{argmin} and \code{argmax} reduce a \code{\link{LazyTensor}} over an \code{index}.
Without one they act within each pair's vector and stay lazy. \code{logsumexp} needs one. \code{x \%*\% y} is
\code{sum(x * y, "j")}, and a plain factor on either side is multiplied as a matrix.
}
\usage{
sum_reduction(x, index)
min_reduction(x, index)
max_reduction(x, index)
argmin_reduction(x, index)
argmax_reduction(x, index)
min_argmin(x, index)
min_argmin_reduction(x, index)
max_argmax(x, index)
max_argmax_reduction(x, index)
Kmin(x, K, index)
Kmin_reduction(x, K, index)
argKmin(x, K, index)
argKmin_reduction(x, K, index)
Kmin_argKmin(x, K, index)
Kmin_argKmin_reduction(x, K, index)
logsumexp_reduction(x, index, weight = NULL)
sumsoftmaxweight(x, index, weight)
sumsoftmaxweight_reduction(x, index, weight)
reduction.LazyTensor(x, opstr, index, opt_arg = NULL)
\method{solve}{LazyTensor}(a, b, alpha = 1e-10, eps = 1e-6, ...)
}
\arguments{
  \item{x, a}{A \code{LazyTensor}.}
  \item{index}{\code{"i"} or \code{"j"}: the index that is reduced away.}
  \item{K}{How many of the smallest to keep.}
  \item{weight}{A \code{LazyTensor} that multiplies \code{exp(x)}.}
  \item{opstr, opt_arg}{KeOps's name of a reduction, such as \code{"ArgKMin"}, and its \code{K} or weight.}
  \item{b, alpha, eps}{The right-hand side, what is added to the diagonal, and the residual at which to stop.}
  \item{...}{Not used.}
}
\value{
A matrix with a row for each point that remains. A complex number takes two adjacent columns. The \code{K} smallest of
vectors come as an array: points by \code{K} by entries. The reductions of both values and positions give a list of
\code{values} and \code{indices}.

Indices of points count from 1, unless \code{\link{kernfold_options}(keops_index_base = 0)} is set. The lazy \code{argmin}
and \code{argmax} within a vector count from 0, as \code{elem} and \code{one_hot} do.
}
\examples{
D <- sqdist(Vi(c(0, 10)), Vj(c(9, 1, 4)))
argKmin(D, 2, "j")
min_argmin(D, "i")
logsumexp(-D, "j", weight = Vj(1:3))
}
