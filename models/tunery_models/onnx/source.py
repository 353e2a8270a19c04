"""An ONNX model, with ONNX Runtime as its peer."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from tunery_core.tensors import Array
from tunery_models.checking.rounding import rounding_of
from tunery_models.graph import Module
from tunery_models.onnx.extents import Extent, value_of
from tunery_models.onnx.graphs import Node, Opsets, label, operands_of, opsets_of
from tunery_models.onnx.importer import Input, import_graph
from tunery_models.onnx.runtime import Runtime, rounds_its_input
from tunery_models.source import Noise, Rounding, Source

_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear")


@dataclass(frozen=True, eq=False)
class OnnxSource(Source):
    peer = "ONNX Runtime"
    front_end = "onnx"

    inputs: Sequence[Input]
    weights: Mapping[str, Array]
    nodes: Sequence[Node]
    outputs: Sequence[str]
    opsets: Opsets
    runtime: Runtime
    # The sizes to tune for, by the name of each symbolic dimension.
    varying: Mapping[str, Sequence[int]]

    @classmethod
    def of(
        cls,
        model: Any,
        shapes: Mapping[str, Sequence[Extent]],
        varying: Mapping[str, Sequence[int]],
        given: Mapping[str, Array],
    ) -> "OnnxSource":
        codes = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
        inputs = [
            Input(name, tuple(shape), helper.tensor_dtype_to_np_dtype(codes[name]), given.get(name))
            for name, shape in shapes.items()
        ]
        weights = {weight.name: numpy_helper.to_array(weight) for weight in model.graph.initializer}
        outputs, opsets = [value.name for value in model.graph.output], opsets_of(model)
        return cls(
            inputs, weights, _needed(model.graph.node, outputs), outputs, opsets, Runtime(opsets), varying
        )

    @functools.cached_property
    def _imported(self) -> tuple[Module, dict[str, Array]]:
        return import_graph(
            self.inputs, self.weights, self.nodes, self.outputs, self.opsets, self.runtime, self.varying
        )

    @property
    def module(self) -> Module:
        return self._imported[0]

    @property
    def fixed(self) -> dict[str, Array]:
        return self._imported[1]

    @property
    def sizes(self) -> dict[str, int]:
        return {name: min(sizes) for name, sizes in self.varying.items()}

    @property
    def names(self) -> list[str]:
        return [given.name for given in self.inputs]

    @property
    def operators(self) -> list[str]:
        return [label(node) for node in self.nodes]

    @property
    def examples(self) -> dict[int, Array]:
        inputs = {
            given.name: (tuple(value_of(extent, self.sizes) for extent in given.shape), given.dtype)
            for given in self.inputs
        }
        found = {name: value for node in self.nodes for name, value in _settings(node, inputs).items()}
        return {self.names.index(name): value for name, value in (found | self.fixed).items()}

    def run(self, arguments: Sequence[Any], noise: Noise | None = None) -> list[Array]:
        values = {**self.weights, **dict(zip(self.names, arguments, strict=True))}
        if other := [name for name, value in self.fixed.items() if not np.array_equal(values[name], value)]:
            raise ValueError(f"{other[0]} has been fixed to another value")
        last_use = {name: node for node in self.nodes for name in operands_of(node)}
        for node in self.nodes:
            try:
                results = self.runtime.run(node, _shaken(node, values, noise) if noise else values)
            except Exception as error:
                raise RuntimeError(f"{label(node)}: {' '.join(str(error).split())[-300:]}") from error
            values |= _noisy(node, values, results, noise) if noise else results
            for name in operands_of(node):
                if last_use[name] is node and name not in self.outputs:
                    del values[name]
        parts = (x if isinstance(x := values[name], list) else [x] for name in self.outputs)
        return [array for part in parts for array in part]

    def until(self, count: int) -> Source:
        needed = {*self.outputs, *(name for node in self.nodes[count:] for name in operands_of(node))}
        outputs = [name for node in self.nodes[:count] for name in node.output if name in needed]
        return replace(self, nodes=self.nodes[:count], outputs=outputs)

    def in_segments(self, arguments: Sequence[Any]) -> tuple[Source, list[Any]] | None:
        # By the name of each new input, that of its value.
        cuts: dict[str, str] = {}
        varying, nodes, outputs = set(self.names), [], list(self.outputs)
        for node in self.nodes:
            if varying.intersection(operands_of(node)):
                varying.update(node.output)
                if node.op_type in _QUANTISERS:
                    cuts |= {name: name for name in node.output}
                    node = copy.deepcopy(node)
                    node.output[:] = [f"{name}'" for name in node.output]
                    outputs += [node.input[0], *node.output]
                elif rounds_its_input(node, self.weights):
                    outputs += [node.input[0]] * (node.input[0] not in outputs)
                    cuts[f"{node.input[0]} as given"] = node.input[0]
                    node = copy.deepcopy(node)
                    node.input[0] += " as given"
            nodes.append(node)
        if not cuts:
            return None
        values = replace(self, outputs=list(cuts.values())).run(arguments)
        inputs = [Input(name, x.shape, x.dtype, None) for name, x in zip(cuts, values, strict=True)]
        # The cuts have the sizes of these arguments.
        own = [replace(given, shape=x.shape) for given, x in zip(self.inputs, arguments, strict=True)]
        segments = replace(self, inputs=[*own, *inputs], nodes=nodes, outputs=outputs, varying={})
        return segments, [*arguments, *values]


def _shaken(node: Node, values: Mapping[str, Any], noise: Noise) -> Mapping[str, Any]:
    """An operator that rounds its input may break a near tie either way, even in a model's own input."""
    if not rounds_its_input(node, values):
        return values
    return {**values, node.input[0]: noise(values[node.input[0]], Rounding())}


def _noisy(node: Node, values: Mapping[str, Any], results: dict[str, Any], noise: Noise) -> dict[str, Any]:
    shapes = [x.shape for name in operands_of(node) if isinstance(x := values[name], np.ndarray)]
    for name, result in results.items():
        if isinstance(result, np.ndarray) and (rounding := rounding_of(node.op_type, shapes, result.shape)):
            results[name] = noise(result, rounding)
    return results


def _needed(nodes: Sequence[Node], outputs: Sequence[str]) -> list[Node]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(operands_of(node))
    return kept[::-1]


def _settings(node: Node, inputs: Mapping[str, tuple[tuple[int, ...], Any]]) -> dict[str, Array]:
    """Valid values for a node's operands that are the model's inputs, where random ones seldom are.

    `inputs` has each one's shape and dtype.
    """
    data = inputs.get(node.input[0]) if node.input else None
    ways: dict[tuple[str, int], Any] = {
        ("Dropout", 2): np.zeros,
        ("Slice", 1): lambda count: np.arange(count) % 2 == 0,
        ("Slice", 2): lambda count: np.full(count, 3),
        ("Slice", 3): np.arange,
        ("Slice", 4): np.ones,
        ("Squeeze", 1): lambda count: np.resize(np.flatnonzero(np.equal(data[0] if data else 1, 1)), count),
    }
    return {
        name: way(int(np.prod(given[0]))).reshape(given[0]).astype(given[1])
        for position, name in enumerate(node.input)
        if (given := inputs.get(name)) and (way := ways.get((node.op_type, position)))
    }
