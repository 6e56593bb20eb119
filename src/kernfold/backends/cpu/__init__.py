"""The CPU back end: explicit vector LLVM IR, compiled by llvmlite."""
