"""Send a TVM PrimFunc, get back the fastest schedule that was checked to compute the same thing."""

from tunery.client import Client, apply_best, best, explain, save_module, tune, tune_module
from tunery.models.report import KernelReport, ModelReport
from tunery.pins.gathering import pin
from tunery.result import Result, ResultSet
from tunery_core.errors import BadInput, Denied, Error, NotFound, TuningFailed, Unavailable
from tunery_core.plans import Explanation

__all__ = [
    "BadInput",
    "Client",
    "Denied",
    "Error",
    "Explanation",
    "KernelReport",
    "ModelReport",
    "NotFound",
    "Result",
    "ResultSet",
    "TuningFailed",
    "Unavailable",
    "apply_best",
    "best",
    "explain",
    "pin",
    "save_module",
    "tune",
    "tune_module",
]
