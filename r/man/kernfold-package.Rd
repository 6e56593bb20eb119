\name{kernfold-package}
\alias{kernfold-package}
\alias{kernfold}
\alias{kernfold_error}
\docType{package}
\title{Fold a Formula over All Pairs of Two Point Sets}
\description{
Kernel sums, log-sum-exp, softmax, nearest neighbours, solves and gradients, in memory that is linear in the inputs.
A \link{LazyArray} behaves as a dense R array would. A \code{\link{LazyTensor}} and \code{\link{keops_kernel}} run scripts
that were written for RKeOps. \code{\link{install_kernfold}} sets up the Python side, which starts at the first formula.
}
\section{Conditions}{
Every error has the class \code{kernfold_error}. One that Python raised is also a \code{kernfold_python_error}, with the
name of the exception in \code{$python_type}. These classes come first where they apply:
\describe{
  \item{\code{kernfold_value_error}, \code{kernfold_type_error}, \code{kernfold_index_error}}{Bad input.}
  \item{\code{kernfold_convergence_error}}{An iteration failed. It has \code{$x}, \code{$status}, \code{$steps} and
    \code{$residual}.}
  \item{\code{kernfold_memory_error}, \code{kernfold_cuda_error}}{Too little memory; no usable GPU.}
  \item{\code{kernfold_setup_error}}{The Python side is missing.}
}
Python's warnings have the class \code{kernfold_warning}.
}
\examples{
x <- matrix(runif(600), ncol = 3)
K <- exp(-sqdist(rows(x), cols(x)) / 0.02)
head(K \%*\% x[, 1])
tryCatch(K \%*\% 1:5, kernfold_error = conditionMessage)
}
