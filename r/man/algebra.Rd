\name{algebra}
\alias{algebra}
\alias{LazyOperator}
\alias{solve.kernfold_lazy}
\alias{logdet}
\alias{eigsh}
\title{Products, Solves and Spectra}
\description{
A \link{LazyArray} with one number for each pair is a matrix. \code{\%*\%} with a plain factor on either side gives a
matrix, as do \code{crossprod} and \code{tcrossprod} from R 4.4.

The product of two lazy matrices is a \code{LazyOperator}. It has \code{\%*\%}, \code{t}, \code{as.matrix}, sums with other
matrices, multiples, and the functions below, but no elementwise ones.
}
\usage{
\method{solve}{kernfold_lazy}(a, b, shift = 0, method = "cg", rtol = NULL, atol = 0,
      maxiter = NULL, x0 = NULL, precond = "auto", info = FALSE, ...)
logdet(x, shift = 0, probes = 32, seed = 0)
eigsh(x, k, which = "largest")
}
\arguments{
  \item{a, x}{A lazy matrix or an operator. It must be positive definite for \code{logdet}, and symmetric for \code{eigsh}.}
  \item{b}{A vector, or a matrix of right-hand sides.}
  \item{shift}{A number or a vector, which is added to the diagonal.}
  \item{method}{\code{"cg"} for a positive definite matrix, \code{"minres"} for any symmetric one, or \code{"lstsq"} for
    least squares of any shape, where \code{shift} is the ridge penalty.}
  \item{rtol, atol}{The residual at which to stop. \code{rtol} defaults to the square root of the precision's epsilon.}
  \item{maxiter, x0}{The most steps, and the start.}
  \item{precond}{\code{"auto"}, or the highest rank of the preconditioner.}
  \item{info}{Whether to return a list of \code{x}, \code{status}, \code{steps}, \code{residual} and \code{rank}.}
  \item{probes, seed}{The number of random vectors in the estimate, and their seed.}
  \item{k, which}{How many eigenpairs, and which: \code{"largest"}, \code{"smallest"} or \code{"magnitude"}.}
  \item{...}{Not used.}
}
\details{
With two further axes, each pair holds a matrix of up to 8 x 8. \code{\%*\%}, \code{solve}, \code{det}, \code{logdet} and
\code{chol} then act on those matrices, and stay lazy. A vector for each pair may be multiplied by a plain matrix on its
right.
}
\value{
\code{solve} gives a vector or a matrix, like \code{b}, or raises a \code{\link[=kernfold_error]{kernfold_convergence_error}}.
\code{logdet} gives a stochastic estimate. \code{eigsh} gives \code{values} and \code{vectors}, as \code{eigen} does.
}
\examples{
K <- exp(-(rows(cars$speed) - cols(cars$speed))^2 / 200)
weights <- solve(K, cars$dist, shift = 0.1)
head(K \%*\% weights)
eigsh(K, 2)$values
logdet(K, shift = 0.1)
}
