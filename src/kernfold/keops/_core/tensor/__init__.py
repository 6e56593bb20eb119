"""LazyTensor, in three layers: what it holds, its algebra, and its reductions."""
