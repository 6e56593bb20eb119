#!/usr/bin/env bash
# Checks the R package, or times it. PYTHON has kernfold. R comes from conda-forge, and all is kept in FOLDER.
set -euo pipefail

fail() {
    echo "r.sh: $*" >&2
    exit 1
}

[[ $# -eq 2 || ($# -eq 3 && $3 == bench) ]] || fail "usage: r.sh PYTHON FOLDER [bench]"
root=$(cd "$(dirname "$0")/../.." && pwd)
# Links are not followed: that would lead out of a virtual environment.
python=$("$1" -c 'import kernfold, sys; print(sys.executable)') || fail "$1 cannot import kernfold."
mkdir -p "$2"
folder=$(cd "$2" && pwd)

if [[ ! -e $folder/r-env/ready ]]; then
    command -v micromamba >/dev/null || fail "micromamba is needed to install R from conda-forge, and is not on PATH."
    rm -rf "$folder/r-env"
    micromamba create --yes --quiet --prefix "$folder/r-env" --override-channels --channel conda-forge \
        'r-base>=4.4' r-reticulate r-testthat r-matrix r-withr r-codetools ||
        fail "could not install R from conda-forge."
    touch "$folder/r-env/ready"
fi

work=$folder/r-work
rm -rf "$work"
mkdir -p "$work/library" "$work/repository/src/contrib"
cd "$work"
# The check lists the packages of a repository. An empty local one keeps it off the network.
touch repository/src/contrib/PACKAGES
echo "options(repos = c(CRAN = 'file://$work/repository'))" >profile.R
export PATH=$folder/r-env/bin:$PATH RETICULATE_PYTHON=$python R_LIBS=$work/library R_PROFILE_USER=$work/profile.R
export KERNFOLD_CACHE_DIR=$work/kernels KERNFOLD_R_MANUAL=$root/docs/r.md _R_CHECK_SYSTEM_CLOCK_=false

Rscript -e 'invisible(reticulate::import("kernfold"))' ||
    fail "reticulate cannot embed $python. It needs a Python that was built with a shared library."
R CMD build "$root/r"

if [[ $# -eq 3 ]]; then
    R CMD INSTALL kernfold_*.tar.gz
    exec Rscript "$root/benchmarks/r_gaussian.R" "$python"
fi

_R_CHECK_TESTS_NLINES_=0 R CMD check --no-manual kernfold_*.tar.gz || fail "R CMD check found an error."
! grep -E '^Status:.*(ERROR|WARNING)' kernfold.Rcheck/00check.log || fail "R CMD check gave a warning."
grep -E -m1 '^\[ FAIL 0 \| WARN 0 \| SKIP 0 \| PASS [1-9]' kernfold.Rcheck/tests/testthat.Rout ||
    fail "the tests warned, were skipped or did not run. See $work/kernfold.Rcheck/tests."
