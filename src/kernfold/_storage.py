"""Tell a tensor that has no memory, such as one whose storage was freed, as FSDP leaves one."""

from typing import Any, Final

# In bytes. No view starts that far into its storage, and on Linux nearly all memory lies above it.
BEYOND_OFFSETS: Final = 1 << 44


def is_offset(tensor: Any, address: int) -> bool:
    """A tensor without memory gives its offset for an address. Only one below `BEYOND_OFFSETS` need be asked about."""
    return bool(address == tensor.storage_offset() * tensor.itemsize)


def with_storage(tensor: Any, name: str = "A tensor") -> Any:
    """A guard for torch's own operations, some of which crash on such a tensor."""
    import torch

    # The tensors of tracers have no storage to free.
    if torch.compiler.is_compiling() or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return tensor
    try:
        is_freed = not tensor.untyped_storage().nbytes() and 0 not in tensor.shape and not tensor._is_zerotensor()
    except RuntimeError:
        # Nor have those of torch.func.
        return tensor
    if is_freed:
        raise TypeError(f"{name}, of shape {tuple(tensor.shape)}, has no memory. Pass one that has not been freed.")
    return tensor
