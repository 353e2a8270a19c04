"""Records for tests of the database, which never looks inside a script."""

from dataclasses import replace

from tunery_core.devices import cpu_device
from tunery_core.plans import Candidate
from tunery_core.wire import Workload
from tunery_db.ledger import Ledger
from tunery_db.records import Caller, Order, Outcome, Rival, Winner

DEVICE = cpu_device("Test CPU", "avx2", 4)
ORDER = Order(
    workload=Workload(key="k" * 64, name="f", symbols=("m",), script="script"),
    sizes=(16,),
    device=DEVICE,
    tvm_version="1.0",
    rules_version=1,
    trials=8,
)
ROOT_USER = Caller("root", "admin")
PASSED = Outcome("ok", latency_ms=2.0, timings_ms=(2.0, 2.1))


def order(**changes):
    return replace(ORDER, **changes)


def ledger(db, name="one", device=DEVICE, lease_seconds=60, emulates=False, **versions):
    return Ledger(db, name, device.name, {"tvm": "1.0", "rules": "1"} | versions, lease_seconds, emulates)


def candidate(number):
    return Candidate(hint={"rule": "r", "tile": [number, 2]}, estimated_ms=1.0)


def winner(latency_ms=1.0):
    return Winner(
        candidate(1).hint, latency_ms, None, "device", "script", [1], None, {"kind": "llvm"}, {}, "code"
    )


def finish(db, searched=8, latency_ms=1.0, rival=None, packing=None, script=None, **versions):
    """Without a `script`, each latency stands for a schedule of its own."""
    script = script or ("script" if latency_ms == 1 else f"script {latency_ms}")
    worker = ledger(db, **versions)
    won = replace(winner(latency_ms), packing=packing, script=script)
    worker.succeed(worker.claim(), won, True, rival and Rival(rival), searched)
