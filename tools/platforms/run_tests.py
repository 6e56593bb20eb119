"""Run pytest, and fail unless this is the platform that is claimed and enough tests pass on it."""

import argparse
import os
import platform
import sys
import tempfile
import zlib
from collections import defaultdict

import pytest

from kernfold.backends.cpu.target import host_target

MACHINES = {"amd64": "x86_64", "aarch64": "arm64"}


class Tally:
    """A plugin that keeps at most `cases` of each test, and counts those that pass."""

    def __init__(self, cases: int | None) -> None:
        self.cases, self.passed = cases, 0

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        families = defaultdict(list)
        # A fixed shuffle. Every n-th case could fall in step with a parameter, and always miss one of its values.
        for item in sorted(items, key=lambda item: zlib.crc32(item.name.encode())):
            families[item.nodeid.partition("[")[0]].append(item)
        kept = {item for family in families.values() for item in family[: self.cases]}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.passed += report.when == "call" and report.passed


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False)
    parser.add_argument("--platform", required=True, help="such as win32-x86_64, darwin-arm64 or linux-x86_64-sse")
    parser.add_argument("--at-least", type=int, required=True, help="the fewest tests that must pass")
    parser.add_argument("--cases", type=int, help="run only so many cases of each test")
    options, for_pytest = parser.parse_known_args()
    machine = platform.machine().lower()
    found = f"{sys.platform}-{MACHINES.get(machine, machine)}-{host_target().isa}"
    if not f"{found}-".startswith(f"{options.platform}-"):
        return f"This is {found}, not {options.platform}."
    print(f"{found}: Python {platform.python_version()}, {host_target().triple}, {host_target().processor}", flush=True)
    tally = Tally(options.cases)
    with tempfile.TemporaryDirectory(prefix="kernfold caché ") as cache:
        os.environ["KERNFOLD_CACHE_DIR"] = cache
        if status := pytest.main(["-q", "-p", "no:cacheprovider", *for_pytest], [tally]):
            return status
    return 0 if tally.passed >= options.at_least else f"Only {tally.passed} tests passed, not {options.at_least}."


if __name__ == "__main__":
    sys.exit(main())
