"""The graph of a function, or of one group of its operations, at one shape.

The general rules and imported traces take the function as it was written, so a CPU's reference also checks
the flattening. A reference on a GPU, or for a sample of the grid, uses the flattened function.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx
from tvm.s_tir import Schedule

from tunery_core.evaluate import bytes_of
from tunery_core.ir import (
    LAYOUT_FREE,
    roles,
    sequence,
    stored_in,
    symbols,
    top_level,
    touched,
    with_root,
)
from tunery_core.names import with_large_names_held
from tunery_core.nodes import PrimFunc, Var
from tunery_core.quotients import with_safe_quotients
from tunery_core.script.guards import guarded
from tunery_core.script.read import iterations
from tunery_rules.analysis.attention import attentions_of
from tunery_rules.analysis.flattening.function import flattened
from tunery_rules.analysis.inlining import decide
from tunery_rules.analysis.normal_form import normal_form
from tunery_rules.analysis.operation import Operation
from tunery_rules.analysis.patterns import pattern_of
from tunery_rules.analysis.reading import operations_in
from tunery_rules.analysis.regularity import NoNormalForm, regular_operations

_ANCHORS = ("convolution", "gemm", "gemv", "pooling", "reduction")


@dataclass(frozen=True, eq=False)
class Analysis:
    func: PrimFunc
    sizes: dict[Var, int]
    # The operations, after inlining. Where there is no normal form, they are the stores as written.
    blocks: tuple[Operation, ...]
    no_normal_form: str | None
    flops: int
    # Names of the blocks that a rule may compute on the way, instead of storing them.
    recomputable: frozenset[str] = frozenset()
    # The name of a group that has no block.
    label: str = ""
    # Where `func` is flattened: the function as it was written.
    nested: PrimFunc | None = None

    @functools.cached_property
    def as_written(self) -> "Analysis":
        """What the general rules schedule, and so the reference."""
        return self if self.nested is None else graph_of(self.nested, self.sizes)

    @functools.cached_property
    def bytes(self) -> int:
        """Of its parameters, whole: each once if it is read, and once if it is written."""
        return sum(bytes_of(param, self.sizes) for used in roles(self.func) for param in used & self._params)

    @functools.cached_property
    def constants(self) -> set[Var]:
        """The parameters that may be packed."""
        listed = {self.func.params[int(position)] for position in self.func.attrs.get(LAYOUT_FREE, [])}
        return listed - roles(self.func)[1] if listed else set()

    @property
    def name(self) -> str:
        """A group goes by its first reduction, or else by its last block."""
        return self.label or next((block for block in self.blocks if block.reduced), self.blocks[-1]).name

    @property
    def pattern(self) -> str:
        if self.no_normal_form:
            return "general"
        if attentions_of(self):
            return "attention"
        patterns = [pattern_of(block) for block in self.blocks]
        if patterns.count("reduction") > 1 and not set(patterns) & set(_ANCHORS[:-1]):
            return "chained_reduction"
        if anchors := [anchor for anchor in _ANCHORS if anchor in patterns]:
            return anchors[0]
        if len(patterns) == 1 and patterns[0] != "injective":
            return patterns[0]
        return "elementwise"

    def normal_form(self) -> Schedule:
        """A new schedule that has just these `blocks`. Its trace begins with the steps that lead to them."""
        assert not self.no_normal_form, self.no_normal_form
        return self._normal.copy()

    @functools.cached_property
    def position(self) -> dict[Operation, int]:
        return {block: position for position, block in enumerate(self.blocks)}

    def consumers(self, producer: Operation) -> list[Operation]:
        return self._others(producer, (block for x in producer.written for block in self._readers[x]))

    def producers(self, consumer: Operation) -> list[Operation]:
        return self._others(consumer, (block for x in consumer.loads for block in self._writers[x.source]))

    def is_output(self, block: Operation) -> bool:
        return not self._params.isdisjoint(block.written)

    def group(self, blocks: Iterable[Operation], results: Iterable[Var]) -> "Analysis":
        """The blocks alone, as a function. What they take from others is a parameter, as `results` are."""
        own = self._others(None, blocks)
        nests = [nest for block in own for _, nest in block.nests]
        inside = stored_in(nests) - self._params - set(results)
        used = [buffer for buffer in touched(nests) if buffer not in self._params]
        params = [*self.func.params, *(buffer for buffer in used if buffer not in inside)]
        func = tirx.PrimFunc(params, sequence(nests), attrs=self.func.attrs)
        func = with_root(func, nests, [buffer for buffer in used if buffer in inside])
        if self.constants:
            # A parameter can be packed only for one kernel.
            alone = {param for param in self.constants if set(self._readers[param]) <= set(own)}
            func = func.with_attr(LAYOUT_FREE, [at for at, param in enumerate(params) if param in alone])
        recomputable = self.recomputable.intersection(b.name for b in own if b.written <= inside)
        return Analysis(func, self.sizes, tuple(own), None, sum(b.count * b.flops for b in own), recomputable)

    def part(self, blocks: Iterable[Operation]) -> "Analysis":
        """As a group whose results are what any other block reads."""
        own = set(blocks)
        # An epilogue stores its last result even if nothing reads that.
        needed = (b for b in own if not (readers := self.consumers(b)) or not own.issuperset(readers))
        return self.group(own, [buffer for block in needed for buffer in block.written])

    def _others(self, block: Operation | None, found: Iterable[Operation]) -> list[Operation]:
        return sorted(set(found) - {block}, key=self.position.__getitem__)

    @functools.cached_property
    def _params(self) -> set[Var]:
        return set(self.func.params)

    @functools.cached_property
    def _readers(self) -> dict[Var, list[Operation]]:
        return _by_buffer((load.source, block) for block in self.blocks for load in block.loads)

    @functools.cached_property
    def _writers(self) -> dict[Var, list[Operation]]:
        return _by_buffer((buffer, block) for block in self.blocks for buffer in block.written)

    @functools.cached_property
    def _normal(self) -> Schedule:
        return normal_form(self.func, {block.name for block in self.blocks})


def analyze(func: PrimFunc, sizes: Sequence[int] = ()) -> Analysis:
    """`sizes` gives each symbolic dimension its value, in the order of their first use."""
    func = guarded(func, dict(zip(symbols(func), sizes, strict=True)))
    func = with_large_names_held(with_safe_quotients(func))
    graph = graph_of(func, dict(zip(symbols(func), sizes, strict=True)))
    irregular = graph.no_normal_form or any(block.irregular is not None for block in graph.blocks)
    if irregular and not (flat := flattened(func, graph.sizes)).same_as(func):
        return replace(graph_of(flat, graph.sizes), nested=func)
    return graph


def graph_of(func: PrimFunc, sizes: dict[Var, int]) -> Analysis:
    try:
        written = regular_operations(top_level(func), sizes)
    except NoNormalForm as reason:
        stores = tuple(operation for nest in top_level(func) for operation in operations_in(nest, sizes))
        return Analysis(func, sizes, stores, str(reason), iterations(func, sizes))
    blocks, recomputable = decide(written, set(func.params))
    return Analysis(func, sizes, tuple(blocks), None, sum(o.count * o.flops for o in written), recomputable)


def _by_buffer(pairs: Iterable[tuple[Var, Operation]]) -> dict[Var, list[Operation]]:
    found = defaultdict(list)
    for buffer, block in pairs:
        found[buffer].append(block)
    return found
