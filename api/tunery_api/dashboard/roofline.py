"""A device's ceilings for one workload, and where they come from. None of them is measured."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunery_api.calls import Profile
from tunery_api.dashboard.charts import Axis, Chart, Point, Series
from tunery_api.dashboard.formats import amount, figure
from tunery_api.dashboard.rendering import workload_url
from tunery_core.devices import Device, Gpu
from tunery_core.gpus import FLOAT8_ARCH, catalogue
from tunery_core.rates import int8_tops, tensor_tflops
from tunery_db.views.bests import Summary

# A CPU's description has neither its clock nor its memory's speed.
_ASSUMED_GHZ = 3
_VECTOR_UNITS = 2
_BYTES_PER_CYCLE_PAST_L2 = 8


@dataclass(frozen=True)
class Ceilings:
    gflops: float
    gbs: float
    # Where the two figures come from, and a word for that.
    basis: str
    kind: str


@dataclass(frozen=True)
class Roofline:
    ceilings: Ceilings
    intensity: float
    bound: str
    # Of the ceiling at this intensity; None if nothing was timed.
    share: float | None
    chart: Chart


def roofline(
    device: Device, profile: Profile, latency_ms: float | None, others: Sequence[Summary]
) -> Roofline | None:
    """`others` are timed results of the same device. A workload with no arithmetic has no place on one."""
    flops, moved = profile.explanation.flops, profile.explanation.bytes
    if not flops or not moved:
        return None
    dtypes = {parameter.dtype for parameter in profile.parameters if parameter.read and parameter.shape}
    top = _ceilings(device, profile.explanation.pattern, dtypes, moved)
    intensity, ridge = flops / moved, top.gflops / top.gbs

    def roof(x: float) -> Point:
        return Point(x=x, y=min(top.gflops, top.gbs * x))

    speed = flops / latency_ms / 1e6 if latency_ms else None
    own = [Point(x=intensity, y=speed, tip=f"{figure(speed)} GFLOP/s")] if speed else []
    rest = [
        _other(other)
        for other in others
        if other.gflops
        and other.gbs
        and top == _ceilings(device, other.operator, set(other.dtypes.split()), other.gbs * other.ms * 1e6)
    ]
    xs = [intensity, ridge, *(point.x for point in rest)]
    left, right = min(xs) / 4, max(xs) * 4
    ys = [roof(left).y, top.gflops, *(point.y for point in own + rest)]
    low, high = min(ys) / 2, max(ys) * 2
    guide = [Point(x=intensity, y=low), roof(intensity)]
    chart = Chart(
        description=f"Roofline: {figure(intensity)} FLOP per byte, "
        + (f"{figure(speed)} GFLOP/s" if speed else "not timed")
        + f", under a {top.kind} ceiling of {figure(roof(intensity).y)} GFLOP/s",
        x=Axis(label="FLOP per byte", range=(left, right)),
        y=Axis(label="GFLOP/s", range=(low, high)),
        series=[
            Series(label=f"{top.kind} ceiling", look="roof", points=[roof(left), roof(ridge), roof(right)]),
            Series(label="this workload's intensity", look="guide", points=[] if own else guide),
            Series(label="others under this ceiling", look="other", points=rest),
            Series(label="this result", look="winner", points=own),
        ],
    )
    bound = "arithmetic" if intensity >= ridge else "bandwidth"
    return Roofline(top, intensity, bound, speed / roof(intensity).y if speed else None, chart)


def _other(summary: Summary) -> Point:
    tip = f"{summary.name}: {figure(summary.gflops)} GFLOP/s\n{summary.shapes}"
    return Point(x=summary.gflops / summary.gbs, y=summary.gflops, tip=tip, link=workload_url(summary))


def _ceilings(device: Device, operator: str, dtypes: set[str], moved: float) -> Ceilings:
    if device.gpu is None:
        return _of_cpu(device, dtypes, moved)
    return _of_gpu(device.gpu, dtypes if operator in ("gemm", "convolution") else set())


def _of_gpu(gpu: Gpu, operands: set[str]) -> Ceilings:
    tera, units = gpu.fp32_tflops, "float32"
    is_float8 = any(dtype.startswith("float8") for dtype in operands)
    # Its output is often of 16 bits.
    if is_float8 and gpu.arch >= FLOAT8_ARCH:
        tera, units = int8_tops(gpu), "8-bit tensor cores"
    elif is_float8 or operands & {"float16", "bfloat16"}:
        tera, units = tensor_tflops(gpu), "16-bit tensor cores"
    elif operands & {"int8", "uint8"}:
        tera, units = int8_tops(gpu), "8-bit tensor cores"
    rates = gpu.fp32_tflops, gpu.bandwidth_gbs
    listed = [row for row in catalogue().values() if (row.fp32_tflops, row.bandwidth_gbs) == rates]
    peaks = f"{amount(tera * 1e12, 'FLOP/s')} ({units}) and {amount(gpu.bandwidth_gbs * 1e9, 'B/s')}"
    basis = (
        f"Peaks of {peaks}, from {'the ' + listed[0].source if listed else gpu.source}. Neither was measured."
    )
    return Ceilings(tera * 1000, gpu.bandwidth_gbs, basis, "catalogue" if listed else "nominal")


def _of_cpu(device: Device, dtypes: set[str], moved: float) -> Ceilings:
    """A CPU is timed with warm caches, so the slope is that of the level that holds the parameters."""
    dtype, width = ("float64", 8) if "float64" in dtypes else ("float32", 4)
    lanes, fused = device.vector_bytes // width, 1 if device.isa == "sse4" else 2
    level, per_cycle = "L3 or memory", _BYTES_PER_CYCLE_PAST_L2
    if moved <= device.l1_bytes * device.threads:
        level, per_cycle = "L1", 2 * device.vector_bytes
    elif moved <= device.l2_bytes * device.threads:
        level, per_cycle = "L2", device.vector_bytes
    cycles = device.threads * _ASSUMED_GHZ
    gflops, gbs = cycles * _VECTOR_UNITS * lanes * fused, cycles * per_cycle
    basis = (
        f"Not measured, and a real CPU may pass it: {device.threads} thread{'s' * (device.threads > 1)} at "
        f"an assumed {_ASSUMED_GHZ} GHz, each with {_VECTOR_UNITS * fused} operations on {lanes} {dtype} "
        f"lanes a cycle ({gflops:,} GFLOP/s) and {per_cycle} bytes a cycle from {level}, where this much "
        f"data lives ({gbs:,} GB/s)."
    )
    return Ceilings(gflops, gbs, basis, "nominal")
