# shellcheck shell=bash disable=SC2034
# What the platforms share. Each script takes the Python that has kernfold, a folder of its own, and pytest's arguments.

set -euo pipefail

if (($# < 2)); then
    echo "usage: $0 PYTHON FOLDER [pytest arguments]" >&2
    exit 2
fi
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
python=$(realpath --no-symlinks "$(command -v "$1")")
mkdir -p "$2"
folder=$(realpath "$2")
shift 2
cd "$root"

# Without bytecode, each start of an emulated Python would compile all that it imports.
unset PYTHONDONTWRITEBYTECODE PYTHONPATH KERNFOLD_CACHE_DIR KERNFOLD_CPU_ISA
export KERNFOLD_TEST_DEVICES=cpu LC_ALL=C.UTF-8
portable=(--confcutdir tests/portable tests/portable)

# need PROGRAM REMEDY
need() {
    command -v "$1" >/dev/null || {
        echo "$(basename "$0"): $1 was not found. $2" >&2
        exit 1
    }
}

# need_debian PROGRAM
need_debian() {
    need "$1" "On Debian or Ubuntu, tools/platforms/install.sh installs it."
}

# conda_environment PREFIX PLATFORM PACKAGE...
conda_environment() {
    [[ $(cat "$1/ready" 2>/dev/null) == "$*" ]] && return
    need micromamba "It fetches programs from conda-forge; see docs/platforms.md."
    rm -rf "$1"
    micromamba create --quiet --yes --prefix "$1" --platform "$2" --override-channels --channel conda-forge "${@:3}"
    echo "$*" >"$1/ready"
}

# pinned PACKAGE...: each in the version that the host's tests use.
pinned() {
    "$python" -c 'import importlib.metadata as m, sys
for name in sys.argv[1:]: print(name + "==" + m.version(name).partition("+")[0])' "$@"
}

# wheels TARGET PIP_ARGUMENT...: unpack another platform's wheels into an empty folder.
wheels() {
    [[ $(cat "$1/ready" 2>/dev/null) == "$*" ]] && return
    rm -rf "$1"
    "$python" -m pip install -qq --no-compile --no-warn-conflicts --root-user-action ignore \
        --only-binary :all: --python-version 3.11 --target "$@"
    echo "$*" >"$1/ready"
}

# emulated_python PYTHON QEMU_COMMAND...: a program in the place of that Python, so that its children are emulated too.
emulated_python() {
    {
        echo '#!/usr/bin/env bash'
        printf '%q ' exec "${@:2}" -0 "$folder/python" "$1"
        echo '"$@"'
    } >"$folder/python"
    chmod +x "$folder/python"
}
