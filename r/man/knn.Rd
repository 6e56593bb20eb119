\name{knn}
\alias{knn}
\title{Nearest Neighbours}
\description{An exact search, on the CPU. For any other formula, or for a GPU, use \code{\link{kmin}}.}
\usage{knn(x, y = x, k = 1, metric = "euclidean")}
\arguments{
  \item{x, y}{The queries and the points to search: matrices or data frames with a point in each row, or vectors.}
  \item{k}{The number of neighbours. If \code{y} is \code{x}, a point is among its own.}
  \item{metric}{\code{"euclidean"}, \code{"sqeuclidean"}, \code{"manhattan"}, \code{"cosine"}, or \code{"inner_product"} for
    the largest products.}
}
\value{
A list of \code{distances} and of \code{indices} from 1, with a row for each query and \code{k} columns, best first. Beyond
the number of points, an index is \code{NA} and its distance infinite.
}
\examples{
knn(iris[c(1, 51, 101), 1:4], iris[1:4], k = 3)
}
