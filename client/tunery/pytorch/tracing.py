"""From Dynamo's graph to ATen's functional operators, by AOTAutograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import OutputType

from tunery_core.errors import Error

_OWN_MEMORY = (OutputType.non_alias, OutputType.unsafe_view_alias)


@dataclass
class Traced:
    # None if it needs gradients.
    module: fx.GraphModule | None = None
    # Whether the module has the very inputs of Dynamo's graph.
    has_same_inputs: bool = False
    # Whether it can also be called in that one's place. Otherwise only `wrapper` can.
    stands_alone: bool = False
    # The positions of the inputs of Dynamo's graph that it writes.
    written: Sequence[int] = ()
    # It sorts out views, shared memory and subclasses, and calls `inner.run`.
    wrapper: Callable[..., Any] = field(init=False)
    inner: Any = None


def traced(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Traced:
    found = Traced()
    tensors = (x for x in example_inputs if isinstance(x, torch.Tensor))
    plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors)

    def capture(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        known = torch._guards.TracingContext.get().fw_metadata
        if len(known.input_info) < len(example_inputs):
            # AOTAutograd has merged them, and would take their present offsets for granted in every call.
            raise Error("an input that it writes overlaps another in its first call")
        found.written = [at for at, own in enumerate(known.input_info) if plain and own.mutates_data]
        found.module, found.has_same_inputs = (
            module,
            plain and len(inputs) == len(example_inputs) and not known.tokens,
        )
        found.stands_alone = (
            found.has_same_inputs
            and all(output.output_type in _OWN_MEMORY for output in known.output_info)
            and not known.mutated_inp_runtime_indices
            and not known.num_intermediate_bases
            and known.grad_enabled_mutation is None
            and len(module.graph.output_node().args[0]) == len(graph.graph.output_node().args[0])
        )

        def run(arguments: list[Any]) -> Any:
            return found.inner.run(*arguments)

        vars(run)["_boxed_call"] = True
        return run

    found.wrapper = aot_autograd(
        fw_compiler=lambda module, inputs: module,
        inference_compiler=capture,
        keep_inference_input_mutations=True,
    )(graph, example_inputs)
    if not plain:
        # PyTorch makes that check in the first call, by a mode under which no operator takes a subclass.
        found.wrapper = torch._functorch.config.patch(check_custom_op_aliasing=False)(found.wrapper)
    return found
