\name{masks}
\alias{masks}
\alias{rowSums}
\alias{colSums}
\alias{rowMeans}
\alias{colMeans}
\alias{pmin}
\alias{pmax}
\alias{ifelse}
\alias{atan2}
\alias{diag}
\alias{det}
\alias{step}
\title{Masked Functions}
\description{
These functions of base R and stats are not generic, so the package masks them. On ordinary values each calls the
function that it hides, which may be that of a package attached earlier, such as Matrix.
}
\usage{
rowSums(x, na.rm = FALSE, dims = 1, ...)
colSums(x, na.rm = FALSE, dims = 1, ...)
rowMeans(x, na.rm = FALSE, dims = 1, ...)
colMeans(x, na.rm = FALSE, dims = 1, ...)
pmin(..., na.rm = FALSE)
pmax(..., na.rm = FALSE)
ifelse(test, yes, no)
atan2(y, x)
diag(x, ...)
det(x, ...)
step(object, ...)
}
\arguments{
  \item{x, y, yes, no, ...}{Lazy arrays or ordinary values.}
  \item{na.rm, dims}{As in base R. \code{rowSums(x, dims = 2)} sums within each pair, and stays lazy.}
  \item{test}{The condition, which must be lazy if a branch is. A \code{\link{LazyTensor}} chooses \code{yes} where it is
    0 or more, as in RKeOps.}
  \item{object}{A \code{LazyTensor}, which gives 1 where it is 0 or more and else 0; or a model.}
}
\details{
\code{ifelse} and \code{atan2} take both kinds of lazy array, \code{step} a \code{LazyTensor}, and the others a
\link{LazyArray}. \code{det} takes a matrix for each pair.
}
\value{As for the dense array. It is lazy if the rows and the columns both remain.}
\examples{
gap <- abs(rows(1:4) - cols(1:6))
rowSums(pmin(gap, 2))
rowSums(diag(2))
}
