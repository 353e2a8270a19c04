"""ATen's operators as values. Any other is taken apart by a decomposition, or stays in PyTorch."""

from tunery_models.pytorch.operators import (  # noqa: F401 (each registers its own)
    arithmetic,
    attention,
    creation,
    indexing,
    pools,
    products,
    reductions,
    scans,
    views,
)
from tunery_models.pytorch.operators.table import converter_of

__all__ = ["converter_of"]
