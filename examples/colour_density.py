"""How common is each pixel's colour? A kernel density over all pairs of pixels of a photograph."""

import argparse
import sys
import time

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image
from tqdm import tqdm

import kernfold as kf

BANDWIDTH = 0.05
NORMALISER = (2 * np.pi * BANDWIDTH**2) ** -1.5
LARGEST_ERROR = 2e-6


def density(queries, colours, device):
    d2 = ((kf.rows(queries) - kf.cols(colours)) ** 2).sum(-1)
    return (-d2 / (2 * BANDWIDTH**2)).exp().sum(axis=1, device=device) * (NORMALISER / len(colours))


def density_in_float64(query, colours):
    d2 = ((colours.astype(np.float64) - query) ** 2).sum(-1)
    return np.exp(-d2 / (2 * BANDWIDTH**2)).mean() * NORMALISER


def peak_memory():
    if sys.platform == "win32":
        return "not measured on Windows"
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6:.0f} MB for the whole process"


def save_picture(photograph, densities, path):
    figure = Figure(figsize=(12, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.imshow(photograph)
    left.set(title="china.jpg, by danielbuechele (CC BY 2.0)", xticks=[], yticks=[])
    image = right.imshow(densities.reshape(photograph.shape[:2]), norm="log", cmap="magma")
    right.set(title="How common each pixel's colour is", xticks=[], yticks=[])
    figure.colorbar(image, label="density in the RGB cube")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, or cuda with one of the CUDA extras installed")
    parser.add_argument("--stride", type=int, default=1, help="keep one pixel in this many, in each direction")
    parser.add_argument("--output", default="colour_density.png")
    options = parser.parse_args()

    photograph = load_sample_image("china.jpg")[:: options.stride, :: options.stride]
    colours = photograph.reshape(-1, 3).astype(np.float32) / 255
    pairs = len(colours) ** 2
    print(f"{len(colours):,} colours, {pairs:.2g} pairs: {4 * pairs / 1e9:.3g} GB as a dense float32 matrix")

    # One call would do; the rows go in parts only to move the progress bar.
    start = time.perf_counter()
    parts = tqdm(np.array_split(colours, 16), unit="part")
    densities = np.concatenate([density(part, colours, options.device) for part in parts])
    seconds = time.perf_counter() - start
    print(f"{seconds:.1f} s on {options.device}, compilation included: {pairs / seconds:.2g} pairs per second")
    print(f"Peak memory: {peak_memory()}")

    sample = np.random.default_rng(0).choice(len(colours), 200)
    error = np.abs(densities[sample] / [density_in_float64(colours[row], colours) for row in sample] - 1).max()
    print(f"Largest relative error of {len(sample)} rows against float64: {error:.1e}")
    if not error <= LARGEST_ERROR:
        sys.exit(f"That is more than the {LARGEST_ERROR} allowed.")

    save_picture(photograph, densities, options.output)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
