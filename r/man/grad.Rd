\name{grad}
\alias{grad}
\alias{grad.LazyArray}
\alias{grad.LazyTensor}
\alias{jacobian}
\alias{jvp}
\alias{vjp}
\alias{divergence}
\alias{laplacian}
\title{Symbolic Derivatives}
\description{
For a \link{LazyArray}, these differentiate the formula of one pair. They stay lazy, and nest to any order. For a
\code{\link{LazyTensor}}, \code{grad} is RKeOps's: it computes the gradient of a reduction.
}
\usage{
grad(f, ...)
\method{grad}{LazyArray}(f, var, ...)
\method{grad}{LazyTensor}(f, gradin, opstr, var, index, ...)
jacobian(f, var)
jvp(f, var, direction)
vjp(f, var, direction)
divergence(f, var)
laplacian(f, var)
}
\arguments{
  \item{f}{The formula. \code{jacobian}, \code{jvp} and \code{vjp} take a \code{LazyArray} only.}
  \item{var}{A lazy array that \code{f} was built from, such as one from \code{rows} or \code{parameter}. For \code{grad} of
    a \code{LazyTensor}, one of its variables, or its position from 0 in the order in which they appear.}
  \item{direction}{What the Jacobian multiplies (\code{jvp}) or is multiplied by (\code{vjp}). A plain one is the same for
    all pairs.}
  \item{gradin}{A \code{LazyTensor} with the shape of the reduction's result.}
  \item{opstr, index}{The reduction, which is \code{"Sum"}, \code{"LogSumExp"}, \code{"Min"} or \code{"Max"}, and the index
    that it runs over.}
  \item{...}{Not used.}
}
\details{
Two calls of \code{rows}, or of \code{Vi}, on one R object are the same variable. \code{rows(x)} and \code{cols(x)} are two,
and so are two calls of \code{parameter}. What R computed before a value became lazy is a constant.
}
\value{
A lazy array. The value of a pair has the axes of \code{var} for \code{grad} and \code{vjp}, those of \code{f} for \code{jvp}
and \code{laplacian}, and both for \code{jacobian}. \code{grad} of a \code{LazyTensor} is a matrix with the shape of the
variable, and one row for a parameter.
}
\examples{
x <- matrix(runif(8), 4)
x_i <- rows(x)
s <- parameter(0.5)
K <- exp(-sqdist(x_i, cols(x)) / s^2)
sum(grad(K, x_i), "j")
sum(grad(K, s))

grad(sqdist(Vi(x), Vj(x)), Vi(rep(1, 4)), "Sum", var = 0, index = "j")
}
