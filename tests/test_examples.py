import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("stride", [4, pytest.param(1, marks=pytest.mark.full)])
def test_the_demo_checks_itself_and_saves_a_picture(stride, tmp_path):
    picture = tmp_path / "density.png"
    command = [sys.executable, ROOT / "examples" / "colour_density.py", "--stride", str(stride), "--output", picture]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "pairs per second" in done.stdout and "against float64" in done.stdout and "Peak memory" in done.stdout
    assert picture.read_bytes().startswith(b"\x89PNG")
