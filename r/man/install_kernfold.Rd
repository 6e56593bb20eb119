\name{install_kernfold}
\alias{install_kernfold}
\alias{check_kernfold}
\title{Set Up the Python Side}
\description{
\code{install_kernfold} installs the Python library in a virtual environment, which it makes if need be, and runs a
kernel there. \code{check_kernfold} tells whether this session can compute.
}
\usage{
install_kernfold(source = NULL, envname = "r-kernfold", extras = NULL, python = NULL)
check_kernfold(verbose = TRUE)
}
\arguments{
  \item{source}{A clone of kernfold, a wheel or source archive of it, or a URL that pip takes. By default, the clone
    that holds the working directory.}
  \item{envname}{The name or path of the environment. Later sessions find \code{"r-kernfold"} by themselves, unless
    reticulate is led elsewhere, as by \code{RETICULATE_PYTHON} or a \file{.venv} in the working directory. For another,
    call \code{reticulate::use_virtualenv} before the first formula.}
  \item{extras}{Optional parts, such as \code{"cuda13"} or \code{"cuda12"} for a GPU.}
  \item{python}{The Python, 3.11 or newer, from which to make the environment. By default one is looked for.}
  \item{verbose}{Whether to say what was found.}
}
\value{
\code{install_kernfold} gives the path of the environment's Python, invisibly. \code{check_kernfold} gives \code{TRUE} or
\code{FALSE}.
}
\examples{
# The first function downloads NumPy and llvmlite, so it runs only if it is needed.
if (!check_kernfold() && interactive()) install_kernfold()
}
