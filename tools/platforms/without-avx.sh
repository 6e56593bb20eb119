#!/usr/bin/env bash
# Two cases of each numerical NumPy test on an emulated Nehalem, where an AVX instruction ends the process.
# shellcheck source=tools/platforms/common.sh
source "$(dirname "$0")/common.sh"
need_debian qemu-x86_64-static

emulated_python "$(realpath "$python")" qemu-x86_64-static -cpu Nehalem
PYTHONPATH=$("$python" -c 'import sys; print(":".join(filter(None, sys.path)))')
PYTHONHOME=$("$python" -c 'import sys; print(sys.base_prefix)')
# The plugins of the host's environment are slow to import.
export PYTHONPATH PYTHONHOME PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPYCACHEPREFIX="$folder/bytecode"
"$folder/python" tools/platforms/run_tests.py --platform linux-x86_64-sse --cases 2 --at-least 45 \
    --confcutdir tests/portable tests/portable/test_{functions,reductions,pair_sets,pruning,large_formulas}.py "$@"
