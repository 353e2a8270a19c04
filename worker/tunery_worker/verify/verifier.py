"""Makes a judge for a function: its input recipes, and its reference compiled for a device."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from tunery_backends.interface import Runner
from tunery_backends.registry import BACKENDS, compile_function
from tunery_core import limits
from tunery_core.devices import Device
from tunery_core.errors import BadInput
from tunery_core.evaluate import bytes_of
from tunery_core.gpus import FLOAT8_ARCH
from tunery_core.ir import dtype_of, roles
from tunery_core.script.allowlist import FLOAT8
from tunery_core.script.read import check_sizes
from tunery_core.shapes import Sizes
from tunery_core.tensors import Array
from tunery_core.wire import Json
from tunery_rules.analysis.attention import attentions_of
from tunery_rules.analysis.function import Analysis, analyze, graph_of
from tunery_rules.analysis.product import narrowest, product_of
from tunery_rules.planning import plain_schedule
from tunery_worker.verify.chunks import with_chunked_reductions
from tunery_worker.verify.cores import OnAllCores, reference_threads
from tunery_worker.verify.expected import Signature
from tunery_worker.verify.judge import Checklist, Judge
from tunery_worker.verify.lanes import with_full_lanes
from tunery_worker.verify.recipes import recipe_for
from tunery_worker.verify.reference import make_reference
from tunery_worker.verify.slicing import Slicer

# From so many iterations on, a reference on a CPU takes longer to run than to compile.
_LONG_ITERATIONS = 1 << 22
# LLVM would otherwise fill its vectors with the float64 totals, and half fill them with all else.
_FULL_VECTORS: Json = {"cl-opt": ["-vectorizer-maximize-bandwidth:bool=1"]}


class Verifier(Judge):
    """The reference runs on `device`. So do candidates, unless a `runner` runs them as on sm_`arch`."""

    def __init__(
        self,
        analysis: Analysis,
        device: Device,
        runner: Runner | None = None,
        most_bytes: float = limits.REFERENCE_BYTES,
        given: Mapping[int, Array] | None = None,
        arch: int | None = None,
    ) -> None:
        own = BACKENDS[device.kind].running.runner()
        super().__init__(
            *checks_for(analysis, device, own.register_scope, most_bytes, arch), own, runner, given
        )


def checks_for(
    analysis: Analysis,
    device: Device,
    register_scope: str,
    most_bytes: float = limits.REFERENCE_BYTES,
    arch: int | None = None,
) -> tuple[Checklist, Any]:
    """With the reference's module. Nothing is run, so the device need not be at hand.

    It works in slices if the buffers that the function writes take more than `most_bytes`.
    """
    written = analysis.as_written
    analyses = [written, *(_at(written, sizes) for sizes in _other_sizes(written))]
    recipes = {tuple(sized.sizes.values()): recipe_for(sized) for sized in analyses}
    # As it is written, a nested function may have work for only a few of a GPU's threads.
    func, chunks = (written.func, {}) if BACKENDS[device.kind].on_host else with_chunked_reductions(analysis)
    sizes, slices = list(analysis.sizes.values()), {}
    if max(map(_written_bytes, analyses)) > most_bytes:
        slicer = Slicer(func, most_bytes)
        slices = {own: tuple(s for p in slicer.outputs for s in slicer.slices(own, p)) for own in recipes}
        func, sizes = slicer.func, slicer.typical(tuple(sizes))
    known = written if func is written.func else analyze(func, sizes)
    module, signature = compiled_reference(analysis, known, device, register_scope, chunks, arch)
    return Checklist(
        recipes=tuple(recipes.items()), signature=signature, slices=tuple(slices.items())
    ), module


def compiled_reference(
    original: Analysis,
    analysis: Analysis,
    device: Device,
    register_scope: str,
    chunks: Mapping[str, int],
    arch: int | None = None,
) -> tuple[Any, Signature]:
    """`analysis` is of the `original`, or of its form in slices or chunks. An `arch` is an emulated GPU's."""
    skip_hidden = any(found.mask.limits or found.softmax.zeroed for found in attentions_of(original))
    is_long = BACKENDS[device.kind].on_host and sum(b.count for b in original.blocks) >= _LONG_ITERATIONS
    threads = reference_threads() if is_long and device.threads == 1 else device.threads
    arch = arch or (device.gpu.arch if device.gpu else 0)
    short_sums = _float8_products(original) if arch >= FLOAT8_ARCH else set()
    # Short sums are known by their buffers' names.
    laid_out = with_full_lanes(analysis.as_written) if is_long and not short_sums else analysis
    plain = plain_schedule(laid_out, device.model_copy(update={"threads": threads})).mod["main"]
    reference = make_reference(plain, register_scope, chunks, skip_hidden, short_sums, apart=is_long)
    signature = Signature(
        dtypes=tuple(map(dtype_of, reference.func.params)), bounded=tuple(reference.bounded)
    )
    module = compile_function(reference.func, device.target | (_FULL_VECTORS if is_long else {}))
    return module if threads == device.threads else OnAllCores(module), signature


def _at(analysis: Analysis, sizes: Sizes) -> Analysis:
    return graph_of(analysis.func, dict(zip(analysis.sizes, sizes, strict=True)))


def _float8_products(analysis: Analysis) -> set[str]:
    """The names of the buffers that sum them."""
    return {
        block.writes[0].buffer.name
        for block in analysis.blocks
        if (found := product_of(block)) and found.multiplies
        if all(dtype_of(narrowest(operand.value)) in FLOAT8 for operand in found.operands)
    }


def _written_bytes(analysis: Analysis) -> int:
    return sum(bytes_of(buffer, analysis.sizes) for buffer in roles(analysis.func)[1])


def _other_sizes(analysis: Analysis) -> Iterator[Sizes]:
    """Ones; small primes; and primes just past the job's sizes, which begin one more tile."""
    own = tuple(analysis.sizes.values())
    small = itertools.islice(_primes_above(30), len(own))
    beyond = (next(_primes_above(size)) for size in own)
    for sizes in dict.fromkeys([(1,) * len(own), tuple(small), tuple(beyond)]):
        try:
            check_sizes(analysis.func, dict(zip(analysis.sizes, sizes, strict=True)))
        except BadInput:
            continue
        if sizes != own:
            yield sizes


def _primes_above(number: int) -> Iterator[int]:
    return (n for n in itertools.count(number + 1) if all(n % d for d in range(2, math.isqrt(n) + 1)))
