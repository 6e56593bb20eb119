\name{keops_kernel}
\alias{keops_kernel}
\alias{keops_grad}
\title{Operators from Formula Strings}
\description{\code{keops_kernel} makes a function of a KeOps formula, and \code{keops_grad} one of its gradient.}
\usage{
keops_kernel(formula, args, sum_scheme = "auto", use_fast_math = TRUE)
keops_grad(operator, var)
}
\arguments{
  \item{formula}{A reduction, such as \code{"Sum_Reduction(f, 1)"} or \code{"ArgKMin_Reduction(f, 5, 0)"}, or
    \code{"Grad(reduction, x, eta)"}. The last number is the index that is reduced: 0 for i, 1 for j. A K or a weight
    stands before it.}
  \item{args}{The variables, as in \code{c("x = Vi(3)", "y = Vj(3)", "s = Pm(1)")}. \code{"Vi(2, 3)"} also gives the position
    among the inputs, from 0.}
  \item{sum_scheme}{\code{"kahan_scheme"} compensates a sum at each term. \code{"auto"}, \code{"block_sum"} and
    \code{"direct_sum"} all give kernfold's usual sum.}
  \item{use_fast_math}{Has no effect.}
  \item{operator}{A result of either function.}
  \item{var}{The name of a variable, or its position from 0.}
}
\details{
A gradient takes one more input, \code{eta}, with the shape of the operator's result. It gives the gradient of
\code{sum(eta * result)}, with the shape of the variable; for a parameter, one row. If \code{eta} has another number of rows
than the result, it is taken to be indexed as the variable is.

Sums have gradients of any order. \code{LogSumExp}, \code{SumSoftMaxWeight}, \code{Min} and \code{Max} have the first.
}
\value{
A \code{function(input, inner_dim = "col")}. \code{input} is a list of matrices, vectors or data frames, by position or by
name. With \code{inner_dim = "row"} or 0, each matrix has a point in each column. The result is as for the
\link[=tensor-reductions]{reductions of a LazyTensor}. Without \code{input}, it gives its formula and arguments.
}
\examples{
op <- keops_kernel(
  "Sum_Reduction(Exp(-s * SqDist(x, y)), 1)",
  c("x = Vi(2)", "y = Vj(2)", "s = Pm(1)")
)
X <- matrix(runif(6), 3)
Y <- matrix(runif(40), 20)
op(list(X, Y, 2))
keops_grad(op, "x")(list(x = X, y = Y, s = 2, eta = rep(1, 3)))
}
