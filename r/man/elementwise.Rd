\name{elementwise}
\alias{elementwise}
\alias{square}
\alias{rsqrt}
\alias{inv}
\alias{relu}
\alias{xlogx}
\alias{sinc}
\alias{clamp}
\alias{sigmoid}
\alias{softplus}
\alias{erf}
\alias{erfc}
\alias{xlogy}
\alias{matern}
\alias{sqnorm2}
\alias{norm2}
\alias{normalize}
\alias{sqdist}
\alias{concat}
\title{Functions of Each Pair}
\description{
These act on the value of each pair, and stay lazy. The first two groups take a \link{LazyArray} or a
\code{\link{LazyTensor}}; on plain values alone they give a \code{LazyTensor}, as in RKeOps. The last takes a \code{LazyArray}.
}
\usage{
square(x)
rsqrt(x)
inv(x)
relu(x)
xlogx(x)
sinc(x)
clamp(x, a, b)

sqnorm2(x)
norm2(x)
normalize(x)
sqdist(x, y)
concat(x, y)

sigmoid(x)
softplus(x)
erf(x)
erfc(x)
xlogy(x, y)
matern(x, nu)
}
\arguments{
  \item{x, y}{Lazy arrays, or plain operands. For \code{matern}, a squared distance.}
  \item{a, b}{The lower and the upper bound.}
  \item{nu}{0.5, 1.5 or 2.5.}
}
\details{
\code{rsqrt(x)} is \code{1 / sqrt(x)}, \code{inv(x)} is \code{1 / x} and \code{sinc(x)} is \code{sinpi(x) / (pi * x)}.
\code{xlogx} and \code{xlogy} are 0 where \code{x} is. \code{sqnorm2}, \code{norm2} and \code{sqdist} are the squared norm,
the norm and the squared distance of each pair's vector, and \code{concat} joins two such vectors.

A \code{LazyArray} also takes R's \code{Complex} group, \code{is.na}, \code{is.nan}, \code{is.finite}, \code{is.infinite},
the \link[=masks]{masked functions}, and the \code{Math} group but for \code{digamma}, \code{trigamma} and the cumulative
functions.
}
\value{A lazy array of the same kind.}
\examples{
x <- matrix(runif(30), 10)
K <- matern(sqdist(rows(x), cols(x)) / 0.5^2, nu = 1.5)
K[1, ]
}
