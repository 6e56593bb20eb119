"""The little of `keopscore` that clients of pykeops touch. Its settings are accepted, and change nothing."""

from kernfold.keops import __version__, get_build_folder, set_build_folder, verbose
from kernfold.keops.keopscore import config

__all__ = ["__version__", "auto_factorize", "config", "get_build_folder", "set_build_folder", "verbose"]

auto_factorize = False
