"""Reductions and solves over points that are spread across the processes of a `torch.distributed` group."""

from typing import Any

from kernfold.distributed._array import ShardedArray, Softmax
from kernfold.distributed._ranks import Ranks
from kernfold.distributed._shards import joined
from kernfold.frameworks.dynamo import hand_over, never_traced

__all__ = ["ShardedArray", "Softmax", "sharded"]


@never_traced
def sharded(block: Any, group: Any = None) -> ShardedArray:
    """The lazy array over the rows and columns of all ranks, each of which passes the same formula on its own shards.

    Shards are joined in the order of the ranks, and may have any lengths. `group` defaults to all processes. Every rank
    must make this call, and then the same reductions and backward passes in the same order.
    """
    ranks = Ranks(group)
    return ShardedArray(*joined(block, ranks), ranks)


hand_over()
