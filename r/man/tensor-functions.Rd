\name{tensor-functions}
\alias{tensor-functions}
\alias{sinxdivx}
\alias{clampint}
\alias{mod}
\alias{real2complex}
\alias{imag2complex}
\alias{exp1j}
\alias{weightedsqnorm}
\alias{weightedsqdist}
\alias{elem}
\alias{elemT}
\alias{extract}
\alias{extractT}
\alias{one_hot}
\alias{matvecmult}
\alias{vecmatmult}
\alias{tensorprod}
\alias{keops_kron}
\alias{keops_tensordot}
\alias{bspline}
\alias{unaryop.LazyTensor}
\alias{binaryop.LazyTensor}
\alias{ternaryop.LazyTensor}
\title{Further Functions of a LazyTensor}
\description{RKeOps's and pykeops's functions of each pair's vector. Positions within a vector count from 0, as they do there.}
\usage{
sinxdivx(x)
clampint(x, a, b)
mod(x, a, b = 0)
real2complex(x)
imag2complex(x)
exp1j(x)
weightedsqnorm(x, s)
weightedsqdist(x, y, s)
elem(x, m)
elemT(x, m, n)
extract(x, m, d)
extractT(x, m, d)
one_hot(x, D)
matvecmult(m, v)
vecmatmult(v, m)
tensorprod(x, y)
keops_kron(x, y, dim_x, dim_y)
keops_tensordot(x, y, dim_x, dim_y, axes_x, axes_y)
bspline(knots, x, k = 0)
unaryop.LazyTensor(x, opstr, opt_arg = NA, opt_arg2 = NA, ...)
binaryop.LazyTensor(x, y, opstr, is_operator = FALSE, ...)
ternaryop.LazyTensor(x, y, z, opstr, ...)
}
\arguments{
  \item{x, y, z, v, knots}{Each a \code{\link{LazyTensor}}, or a number or vector.}
  \item{a, b}{Whole bounds for \code{clampint}. \code{mod} gives the remainder by \code{a}, from \code{b} up to \code{a + b}.}
  \item{s}{One weight, one for each entry, or a flat symmetric matrix.}
  \item{m}{A position from 0. For the two products, a matrix that is stored row by row.}
  \item{n, d, D}{The length of the result.}
  \item{dim_x, dim_y}{The extents of the arrays that \code{x} and \code{y} hold, last axis fastest.}
  \item{axes_x, axes_y}{The axes to sum over, from 0.}
  \item{k}{The degree.}
  \item{opstr, is_operator}{The name of an operation in formula strings, or else a sign such as \code{"+"}.}
  \item{opt_arg, opt_arg2}{Whole numbers that the operation takes.}
  \item{...}{Accepted, with no effect.}
}
\details{
\code{elem} and \code{extract} take entries out of a vector, and \code{elemT} and \code{extractT} put them into one of zeros.
\code{one_hot} has a 1 at the position nearest to \code{x}. \code{exp1j(x)} is \code{exp(1i * x)}.
}
\value{A \code{LazyTensor}.}
\examples{
x_i <- Vi(matrix(1:6, 2))
sum(extractT(elem(x_i, 2), 1, 4), "j")
sum(weightedsqnorm(x_i, c(1, 0, 2)), "j")
}
