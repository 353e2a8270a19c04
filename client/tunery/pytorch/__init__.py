"""The back end of `torch.compile(model, backend="tunery")`."""

from tunery.pytorch.dynamo import backend
from tunery.pytorch.notices import FallbackWarning, GraphReport

__all__ = ["FallbackWarning", "GraphReport", "backend"]
