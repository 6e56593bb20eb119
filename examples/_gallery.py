"""What the scripts of the gallery share: their flags, and making and saving a figure."""

import argparse
import sys
from pathlib import Path

from matplotlib.figure import Figure


def flags(description, *, device=False):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="the size that the tests run")
    parser.add_argument("--output", default=f"{Path(sys.argv[0]).stem}.png", help="the picture (%(default)s)")
    if device:
        import torch

        parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def panels(count, height=4, **options):
    """A figure, and its axes side by side."""
    figure = Figure(figsize=(12, height), layout="constrained")
    return figure, figure.subplots(1, count, **options)


def save(figure, path):
    figure.savefig(path, dpi=100, bbox_inches="tight")
    print(f"Saved {path}")
