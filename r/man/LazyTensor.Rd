\name{LazyTensor}
\alias{LazyTensor}
\alias{Vi}
\alias{Vj}
\alias{Pm}
\alias{get_inner_dim}
\alias{is.LazyTensor}
\alias{is.ComplexLazyTensor}
\alias{is.LazyMatrix}
\alias{is.LazyVector}
\alias{is.LazyParameter}
\alias{is.ComplexLazyParameter}
\title{RKeOps's Lazy Tensors}
\description{
A \code{LazyTensor} holds a vector for each pair (i, j), and follows RKeOps's rules. It does not mix with a \link{LazyArray}.
}
\usage{
LazyTensor(x, index = NA, is_complex = FALSE)
Vi(x, is_complex = FALSE)
Vj(x, is_complex = FALSE)
Pm(x, is_complex = FALSE)

get_inner_dim(x)
is.LazyTensor(x)
is.ComplexLazyTensor(x)
is.LazyMatrix(x)
is.LazyVector(x)
is.LazyParameter(x)
is.ComplexLazyParameter(x)
}
\arguments{
  \item{x}{A matrix or data frame with a point in each row, or a vector. With an index, a vector is one column. The
    functions that ask take a \code{LazyTensor}.}
  \item{index}{\code{"i"}, \code{"j"}, or \code{NA} for a parameter.}
  \item{is_complex}{Whether to make real values complex. Complex ones always are.}
}
\details{
Arithmetic and comparisons act on each entry, and a comparison gives 0 or 1. \code{x | y} is the scalar product. A plain
number or vector is a parameter.

It takes \code{abs}, \code{sign}, \code{sqrt}, \code{exp}, the logarithms but \code{log1p}, \code{sin}, \code{cos}, \code{tan}
and their inverses, \code{round}, \code{floor}, \code{ceiling}, the \code{Complex} group, \code{t}, \code{dim}, the
\link[=elementwise]{shared} and the \link[=tensor-functions]{further functions}, and the \link[=tensor-reductions]{reductions}.

\code{$formula} is its formula as a string, \code{$dimres} the length of its vector, and \code{$data} its variables' values.
}
\value{
A \code{LazyTensor}. \code{get_inner_dim} gives the length of its vector. \code{is.LazyMatrix} tells whether it depends on
an index, \code{is.LazyVector} whether it does not, and the last two whether it is one real or one complex number.
}
\examples{
x_i <- LazyTensor(matrix(runif(12), 4), index = "i")
y_j <- Vj(matrix(runif(300), 100))
K <- exp(-sum((x_i - y_j)^2) / 0.5^2)
sum(K, index = "j")
}
