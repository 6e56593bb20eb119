#!/usr/bin/env bash
# A few cases of each NumPy test on an aarch64 CPython, under qemu.
# shellcheck source=tools/platforms/common.sh
source "$(dirname "$0")/common.sh"
need_debian qemu-aarch64-static
need_debian /usr/aarch64-linux-gnu/lib/ld-linux-aarch64.so.1

conda_environment "$folder/conda" linux-aarch64 python=3.11 libstdcxx
mapfile -t packages < <(pinned numpy llvmlite platformdirs scipy mpmath pytest)
wheels "$folder/wheels" --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
    --platform manylinux2014_aarch64 "${packages[@]}"

emulated_python "$folder/conda/bin/python3.11" qemu-aarch64-static -cpu neoverse-n1 -L /usr/aarch64-linux-gnu
export PYTHONHOME="$folder/conda" PYTHONPATH="$root/src:$folder/wheels" PYTHONPYCACHEPREFIX="$folder/bytecode"
# What is only compiled comes out alike on any host.
"$folder/python" tools/platforms/run_tests.py --platform linux-arm64-neon --cases 3 --at-least 100 "${portable[@]}" \
    --deselect tests/portable/test_object_code.py::test_the_code_stands_alone "$@"
