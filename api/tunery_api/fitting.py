"""Fits a device's cost model to the timings that the database holds for it."""

import contextlib
import math

from tunery_backends.registry import BACKENDS
from tunery_core.devices import Device
from tunery_core.errors import BadInput
from tunery_core.fitting import Timing, fit
from tunery_core.upkeep import Fit
from tunery_db import fleet
from tunery_db.database import Database
from tunery_db.trials import counted_timings
from tunery_rules import RULES_VERSION

_FEWEST, _MOST = 20, 2000


def fit_device(db: Database, device: Device) -> Fit:
    typical, timings = BACKENDS[device.kind].costs(device), []
    for slot, stored, milliseconds in counted_timings(db, device.name, RULES_VERSION, _MOST):
        # A dump may hold anything in their place.
        with contextlib.suppress(KeyError, TypeError, ArithmeticError, ValueError):
            if 0 < sum(map(typical.seconds, counts := typical.read(stored))) < math.inf:
                timings.append(Timing(slot, counts, milliseconds / 1e3))
    if len(timings) < _FEWEST:
        raise BadInput(
            f"a fit needs {_FEWEST} timings, and {device.name} has {len(timings)}; tune more functions first"
        )
    found = fit(typical, timings)
    fleet.set_costs(
        db, device.name, {name: constant.fitted for name, constant in found.constants.items()} or None
    )
    return found
