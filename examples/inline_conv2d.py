"""A 2-D convolution on tensor cores, as an implicit matrix product. The kernels are in inline_conv2d.cu."""

from pathlib import Path

import torch

import kernfold as kf

# Of one block: its pixels, the bytes of taps at a step, and its threads. Then the blocks on a multiprocessor.
TILE = {"PIXELS": 128, "TAP_BYTES": 64, "THREADS": 256, "BLOCKS": 2}
FILTER_TILES = (96, 64, 32)

# Without a GPU it can still be compiled.
module = kf.inline.cuda(
    Path(__file__).with_suffix(".cu"), defines=TILE, arch=None if torch.cuda.is_available() else "sm_90"
)


def _xy(value):
    """One number, or torch's (height, width), as the kernels' (x, y)."""
    height, width = (value, value) if isinstance(value, int) else value
    return width, height


def _tiles(size, tile):
    return -(-size // tile)


def conv2d(x, weight, bias=None, stride=1, padding=0, dilation=1):
    """As `torch.nn.functional.conv2d` with one group. Sums are in float32, and float32 is multiplied as TF32."""
    if x.ndim != 4 or weight.ndim != 4 or x.shape[1] != weight.shape[1] or not weight.numel():
        raise ValueError(f"Cannot convolve images of shape {tuple(x.shape)} with filters of {tuple(weight.shape)}.")
    filters, taps = len(weight), weight.shape[1:].numel()
    if bias is not None and bias.shape != (filters,):
        raise ValueError(f"bias must have the shape ({filters},), not {tuple(bias.shape)}.")
    image, window, stride, padding, dilation = map(_xy, (x.shape[2:], weight.shape[2:], stride, padding, dilation))
    if min(stride + dilation) < 1 or min(padding) < 0:
        raise ValueError("stride and dilation must be positive, and padding must not be negative.")
    padded = [size + 2 * border for size, border in zip(image, padding, strict=True)]
    result = [(padded[k] - dilation[k] * (window[k] - 1) - 1) // stride[k] + 1 for k in range(2)]
    if min(result) < 1:
        raise ValueError("The window is larger than the padded image.")
    if x.shape[1] * padded[0] * padded[1] >= 2**30:
        raise ValueError("One padded image must have fewer than 2**30 entries.")

    # Gathering the patches costs a block about as much as 64 filters.
    tile = min(FILTER_TILES, key=lambda size: _tiles(filters, size) * (size + 64))
    step = TILE["TAP_BYTES"] // x.element_size()
    arranged = x.new_empty((_tiles(filters, tile) * tile, _tiles(taps, step) * step))
    table = x.new_empty((arranged.shape[1], 4), dtype=torch.int32)
    module.arrange[x.dtype](
        *(weight.contiguous(), arranged, table, filters, taps, len(table), image, window, dilation),
        grid=len(arranged),
        block=256,
    )
    out, pixels = x.new_empty((len(x), filters, result[1], result[0])), len(x) * result[0] * result[1]
    module.convolve[x.dtype, tile](
        *(x.contiguous(), arranged, table, None if bias is None else bias.contiguous(), out),
        *(pixels, filters, len(table), x.shape[1:].numel(), image, result, stride, padding),
        grid=_tiles(pixels, TILE["PIXELS"]) * _tiles(filters, tile),
        block=TILE["THREADS"],
    )
    return out


def main():
    if not torch.cuda.is_available():
        print(f"Compiled {module.convolve[torch.float16, 96]}. Running it needs a GPU.")
        return
    x, weight, bias = (
        torch.randn(*shape, device="cuda").half() for shape in [(100, 3, 224, 224), (96, 3, 11, 11), [96]]
    )
    got = conv2d(x, weight, bias, stride=4, padding=2)
    want = torch.nn.functional.conv2d(x.double(), weight.double(), bias.double(), stride=4, padding=2)
    torch.testing.assert_close(got.double(), want, rtol=1e-3, atol=1e-3)
    print(f"The result of shape {tuple(got.shape)} is within the rounding of float16 of torch's in float64.")


if __name__ == "__main__":
    main()
