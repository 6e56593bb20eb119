"""Add two tensors with a hand-written CUDA kernel, as a torch operator with a gradient."""

import torch

import kernfold as kf

SOURCE = """
__global__ void add(const float* x, const float* y, float* out, int64_t n) {
    int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = x[i] + y[i];
}
"""
THREADS = 256

# Without a GPU it can still be compiled.
module = kf.inline.cuda(SOURCE, arch=None if torch.cuda.is_available() else "sm_90")


@kf.inline.torch_op("examples::add", backward=lambda grad: (grad, grad))
def add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if x.shape != y.shape:
        raise ValueError(f"Cannot add tensors of shapes {tuple(x.shape)} and {tuple(y.shape)}.")
    out, n = x.new_empty(x.shape), x.numel()
    module.add(x.contiguous(), y.contiguous(), out, n, grid=(n + THREADS - 1) // THREADS, block=THREADS)
    return out


def main():
    if not torch.cuda.is_available():
        print(f"Compiled {module}. Running it needs a GPU.")
        return
    x, y = torch.randn(2, 1_000_003, device="cuda").unbind()
    total = add(x.requires_grad_(), y)
    total.square().sum().backward()
    torch.testing.assert_close((total, x.grad), (x + y, 2 * (x + y)), rtol=0, atol=0)
    print(f"{module.add} equals torch's sum, and so does its gradient.")


if __name__ == "__main__":
    main()
