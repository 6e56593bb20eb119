\name{rkeops-options}
\alias{rkeops-options}
\alias{def_rkeops_options}
\alias{get_rkeops_options}
\alias{set_rkeops_options}
\alias{get_rkeops_option}
\alias{set_rkeops_option}
\alias{rkeops_use_float32}
\alias{rkeops_use_float64}
\alias{rkeops_use_cpu}
\alias{rkeops_use_gpu}
\alias{rkeops_enable_verbosity}
\alias{rkeops_disable_verbosity}
\alias{use_cpu}
\alias{use_gpu}
\alias{compile4cpu}
\alias{compile4gpu}
\alias{compile4float32}
\alias{compile4float64}
\alias{check_rkeops}
\alias{install_rkeops}
\alias{clean_rkeops}
\alias{get_rkeops_build_dir}
\alias{get_rkeops_cache_dir}
\alias{set_rkeops_cache_dir}
\alias{stat_rkeops_cache_dir}
\title{RKeOps's Options and Set-Up}
\description{
The functions of RKeOps 2, and those of version 1 that its scripts commonly call. They act on the same settings as
\code{\link{kernfold_options}}, and on kernfold's cache of compiled kernels.
}
\usage{
def_rkeops_options(backend = "CPU", device_id = -1, precision = "float64",
                   verbosity = FALSE, debug = FALSE)
get_rkeops_options(option = NULL)
set_rkeops_options(input = NULL)
rkeops_use_float32()
rkeops_use_float64()
rkeops_use_cpu(ncore = NULL)
rkeops_use_gpu(device = -1)
rkeops_enable_verbosity()
rkeops_disable_verbosity()

check_rkeops(verbose = TRUE)
install_rkeops(envname = NULL, ...)
get_rkeops_cache_dir()
get_rkeops_build_dir()
set_rkeops_cache_dir(cache_dir = NULL, verbose = TRUE)
stat_rkeops_cache_dir(verbose = TRUE, ...)
clean_rkeops(...)

get_rkeops_option(option)
set_rkeops_option(option, value)
use_cpu(ncore = NULL)
use_gpu(device = -1)
compile4cpu()
compile4gpu()
compile4float32()
compile4float64()
}
\arguments{
  \item{backend}{\code{"CPU"} or \code{"GPU"}.}
  \item{device_id, device}{The GPU, from 0; -1 is the first.}
  \item{precision}{\code{"float64"} or \code{"float32"}. RKeOps defaults to the second.}
  \item{verbosity}{Whether each reduction gives a message.}
  \item{debug, ...}{Accepted, with no effect.}
  \item{option, value}{The name of an option, and its value.}
  \item{input}{A named list of options. \code{NULL} restores the defaults.}
  \item{ncore}{The number of threads. \code{NULL} and 0 mean all cores.}
  \item{verbose}{Whether to give a message.}
  \item{envname}{As for \code{\link{install_kernfold}}, which is called unless kernfold works already.}
  \item{cache_dir}{A folder, or \code{NULL} for the default.}
}
\value{
The functions that read give options, a path or a size. \code{check_rkeops} gives \code{TRUE} or \code{FALSE}. The others give
\code{NULL}, invisibly.
}
\examples{
rkeops_use_float32()
get_rkeops_options("precision")
set_rkeops_options()
}
