"""Ready-made jobs. Each is a short client of the public interface."""

from typing import TYPE_CHECKING

from kernfold.ops._chamfer import chamfer
from kernfold.ops._kde import kde
from kernfold.ops._kmeans import Clustering, kmeans
from kernfold.ops._knn import Neighbours, knn
from kernfold.ops._knn_graph import knn_graph
from kernfold.ops._radius_graph import radius_graph

__all__ = ["Clustering", "Neighbours", "chamfer", "kde", "kmeans", "knn", "knn_graph", "radius_graph"]

if TYPE_CHECKING:
    from kernfold.ops.aev import AEV as AEV
else:

    def __getattr__(name: str) -> object:
        # It is a torch module, and the other jobs need no torch.
        if name == "AEV":
            from kernfold.ops.aev import AEV

            return AEV
        raise AttributeError(f"module 'kernfold.ops' has no attribute {name!r}")
