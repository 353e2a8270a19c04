"""From a graph of ATen's operators, which write to nothing but by a last `copy_`, to values."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode

from tunery_core.arrays import as_array
from tunery_core.ir import itemsize
from tunery_models.bands import band_in
from tunery_models.lowering import last_line
from tunery_models.pytorch import fakes
from tunery_models.pytorch.decompositions import decomposition_of
from tunery_models.pytorch.listing import Call, Ref, in_order, label, mapped, operator_of
from tunery_models.pytorch.loops.values import Kind, Like, Unsupported, Value, broadcast, copy, full
from tunery_models.pytorch.operators import converter_of
from tunery_models.pytorch.operators.attention import FUSED
from tunery_models.pytorch.operators.creation import band

aten = torch.ops.aten
# What follows from weights is held beside them, if it is no larger than they are, or than this.
_MOST_FOLDED_BYTES = 2**24
_MOST_DEPTH = 12
_DROPPED = (aten._assert_tensor_metadata.default,)


def is_view(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and (
        target.is_view or target is aten._unsafe_view.default
    )


class Importer:
    """`weights` are the positions of inputs that seldom change. `fixed` has those that never do, by node."""

    def __init__(
        self,
        module: fx.GraphModule,
        device: Any,
        weights: Collection[int] = (),
        fixed: Mapping[fx.Node, Any] | None = None,
    ) -> None:
        self._module, self._device, self._fixed = module, device, fixed or {}
        # An exported program's inputs come without strides, wherever its examples lay.
        self._is_exported = fixed is not None
        nodes = in_order(module)
        self.placeholders = [node for node in nodes if node.op == "placeholder"]
        self.values: dict[fx.Node, Any] = {}
        # By the position of each input that is a tensor, its elements without those that it repeats.
        self.inputs: dict[int, Value] = {}
        self.writes: dict[int, Value] = {}
        # Why each operator that stays in PyTorch does, by its label.
        self.failures: dict[str, str] = {}
        self.recipes: list[Call] = []
        self._of_weights: set[Ref] = set(map(Ref, weights))
        self._known: dict[Any, Any] = {}
        self._origin, self._depth = "", 0
        self._folds = device.type == "cpu"
        written = {node.args[0] for node in nodes if node.target is aten.copy_.default}
        _equate_lengths(nodes)
        for position, node in enumerate(nodes):
            self._origin = label(node)
            try:
                is_weight = position in weights and node not in written
                self.values[node] = (
                    self._input(node, position, is_weight) if node.op == "placeholder" else self._node(node)
                )
            except Unsupported as why:
                if node.op == "call_function":
                    self.failures[label(node)] = str(why)
                self.values[node] = mapped(node.meta.get("val"), self._unknown)

    def _unknown(self, fake: Any) -> Any:
        """A result of PyTorch's own, so that the operators after it can be tried."""
        try:
            return (
                Value(Kind.GIVEN, *vars(self._like(fake)).values())
                if isinstance(fake, torch.Tensor)
                else None
            )
        except Unsupported as why:
            return why

    def _like(self, fake: Any) -> Like:
        if fake.device != self._device and not self._is_exported:
            raise Unsupported(f"one of its tensors is on {fake.device}")
        return fakes.like_of(fake)

    def _input(self, node: fx.Node, position: int, is_weight: bool) -> Any:
        if node in self._fixed:
            return self.constant(self._fixed[node])
        if not isinstance(fake := node.meta.get("val"), torch.Tensor):
            return self._number(fake)
        like = self._like(fake)
        if self._is_exported:
            return self.inputs.setdefault(position, Value(Kind.GIVEN, like.shape, like.dtype))
        shape = tuple(
            1 if step == 0 and n != 0 else n for n, step in zip(like.shape, fakes.strides(fake), strict=True)
        )
        self.inputs[position] = Value(Kind.GIVEN, shape, like.dtype, order=fakes.order_of(fake))
        whole = broadcast(self.inputs[position], like.shape)
        whole.recipe = Ref(position) if is_weight and self._folds and whole is self.inputs[position] else None
        return whole

    def _number(self, fake: Any) -> Any:
        if isinstance(fake, torch.SymFloat | torch.SymBool):
            return Unsupported("it takes a number that is known only as it runs")
        return fakes.size_of(fake)

    def constant(self, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return (
                tensor if isinstance(tensor, int | float | str | None) else Unsupported("it takes a function")
            )
        like = fakes.like_of(tensor) if tensor.ndim == 0 else self._like(tensor)
        # A mask is arithmetic on indices. A weight stays data whatever it holds, so that models share kernels.
        may_be_mask = tensor.ndim != 1 and not isinstance(tensor, torch.nn.Parameter)
        with torch.utils._python_dispatch._disable_current_modes():
            found = band_in(as_array(tensor)) if may_be_mask and not tensor.is_meta else None
        value = Value(Kind.GIVEN, like.shape, like.dtype, order=fakes.order_of(tensor))
        if found:
            value = band(like, found.inside, found.outside, found.first, found.stop)
        value.recipe = self._recorded(Call(None, (tensor.detach(),), {}))
        self._of_weights.update([value.recipe] * (value.kind is Kind.GIVEN))
        return value

    def _recorded(self, call: Call) -> Ref:
        self.recipes.append(call)
        return Ref(len(self.placeholders) + len(self.recipes) - 1)

    def _node(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return self.constant(operator.attrgetter(str(node.target))(self._module))
        fake = node.meta.get("val")
        if node.target in _DROPPED:
            return None
        if isinstance(fake, torch.SymInt | torch.SymFloat | torch.SymBool | int) and "scalar" not in str(
            node.target
        ):
            return self._number(fake)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            if args[0][args[1]] is None and node.users and fake is not None:
                self.failures.setdefault(label(node.args[0]), f"its result {args[1]} is needed")
            return args[0][args[1]] or mapped(fake, self._unknown)
        if node.target is aten.copy_.default and node.args[0] in self.placeholders and _are_tensors(args[:2]):
            new = self.applied(aten.copy.default, args, {}, fake, None)
            self.writes[self.placeholders.index(node.args[0])] = new
            return new
        given = fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
        return self.applied(node.target, args, kwargs, fake, given)

    def applied(self, target: Any, args: Any, kwargs: Any, fake: Any, given: Any) -> Any:
        """`fake` is PyTorch's idea of the result, and `given` that of the arguments."""
        if not isinstance(target, torch._ops.OpOverload) or target.namespace not in ("aten", "prims"):
            raise Unsupported("it is none of PyTorch's own operators")
        if target._schema.is_mutable:
            raise Unsupported("it writes to its operand")
        if torch.Tag.nondeterministic_seeded in target.tags and operator_of(target) not in FUSED:
            raise Unsupported("it draws random numbers")
        leaves: list[Any] = []
        mapped((args, kwargs), leaves.append)
        if why := next((x for x in leaves if isinstance(x, Unsupported)), None):
            raise Unsupported(str(why))
        likes = mapped(fake, lambda x: self._like(x) if isinstance(x, torch.Tensor) else None)
        if likes is None:
            raise Unsupported("its result is no tensor")
        key = (
            target,
            repr(mapped((args, kwargs), lambda x: ("value", x.number) if isinstance(x, Value) else x)),
        )
        if key not in self._known:
            recipe = self._recipe(target, args, kwargs, leaves, likes)
            first = Value(Kind.GIVEN, (), "").number
            lowered = None
            if not recipe or is_view(target) or recipe not in self._of_weights:
                try:
                    lowered = self._lowered(target, args, kwargs, likes, given)
                except Unsupported:
                    if not recipe:
                        raise
            self._known[key] = self._results(target, lowered, fake, recipe, first)
        return self._known[key]

    def _recipe(self, target: Any, args: Any, kwargs: Any, leaves: Sequence[Any], likes: Any) -> Ref | None:
        tensors = [x for x in leaves if isinstance(x, Value)]
        if (
            not self._folds
            or any(x.recipe is None for x in tensors)
            or any(hasattr(x, "free_symbols") for x in leaves)
        ):
            return None
        results = [x for x in (likes if isinstance(likes, list | tuple) else [likes]) if x]
        if not all(isinstance(n, int) for x in (*results, *tensors) for n in x.shape):
            return None
        if not is_view(target) and _bytes(results) > max(_bytes(tensors), _MOST_FOLDED_BYTES):
            return None
        recipe = self._recorded(
            Call.of(target, *mapped((args, kwargs), lambda x: x.recipe if isinstance(x, Value) else x))
        )
        self._of_weights.update([recipe] * any(x.recipe in self._of_weights for x in tensors))
        return recipe

    def _results(self, target: Any, lowered: Any, fake: Any, recipe: Ref | None, first: int) -> Any:
        """`first` is a number below those of the values that are the operator's own."""
        if isinstance(fake, list | tuple):
            parts = []
            for at, own in enumerate(fake):
                part = recipe and self._recorded(Call(operator.getitem, (recipe, at), {}))
                self._of_weights.update([part] if part and recipe in self._of_weights else [])
                parts.append(self._results(target, lowered[at] if lowered else None, own, part, first))
            return parts
        if not isinstance(fake, torch.Tensor) or (lowered is None and not recipe):
            return None
        like, order = fakes.like_of(fake), fakes.order_of(fake)
        if recipe and not (lowered and lowered.transparent) and not (lowered and is_view(target)):
            return Value(Kind.GIVEN, like.shape, like.dtype, order=order, recipe=recipe, origin=self._origin)
        if lowered.dtype != like.dtype or lowered.rank != len(like.shape):
            raise Unsupported("its decomposition gives another type")
        if lowered.size == 0:
            lowered = full(like.shape, like.dtype, 0)
        if lowered.number < first and is_view(target):
            return lowered
        if not is_view(target):
            is_own = lowered.number > first and lowered.kind not in (Kind.VIEW, Kind.GIVEN)
            if not is_own or (lowered.stored and lowered.layout != order):
                lowered = copy(lowered)
            lowered.order = order
        lowered.recipe = recipe
        self._name(lowered, first)
        return lowered

    def _name(self, value: Value, first: int) -> None:
        if value.number > first and value.origin is None:
            value.origin = self._origin
            for operand in value.operands:
                self._name(operand, first)

    def _lowered(self, target: Any, args: Any, kwargs: Any, likes: Any, given: Any) -> Any:
        why: Exception = Unsupported("there is neither a converter nor a decomposition for it")
        if converter := converter_of(target):
            try:
                positional, named = _arguments(target, args, kwargs)
                return converter(likes, *positional, **named)
            except Unsupported as own:
                why = own
            except (TypeError, ValueError, OverflowError) as error:
                why = Unsupported(f"its converter doesn't take these arguments: {last_line(error)}")
        if given is None or self._depth > _MOST_DEPTH or not (decomposition := decomposition_of(target)):
            raise why
        self._depth += 1
        try:
            return _Decomposing(self, (args, kwargs), given).results(decomposition)
        except Unsupported:
            if converter:
                raise why from None
            raise
        except Exception as error:
            raise Unsupported(f"its decomposition fails: {last_line(error)}") from error
        finally:
            self._depth -= 1


class _Decomposing(TorchDispatchMode):  # type: ignore[misc]
    """Runs a decomposition on fake tensors, and imports each operator that it calls."""

    def __init__(self, importer: Importer, values: Any, given: Any) -> None:
        super().__init__()
        self._importer, self._given = importer, given
        # With each tensor, so that its `id` stays its own.
        self._values: dict[int, tuple[Any, Any]] = {}
        self._bind(given, values)

    def results(self, decomposition: Any) -> Any:
        with (
            detect_fake_mode(self._given) or torch._subclasses.FakeTensorMode(),
            enable_python_dispatcher(),
            self,
        ):
            results = decomposition(*self._given[0], **self._given[1])
        if results is NotImplemented:
            raise Unsupported("its decomposition doesn't take these arguments")
        return mapped(results, self._value)

    def _bind(self, fake: Any, value: Any) -> None:
        if isinstance(fake, torch.Tensor):
            self._values[id(fake)] = fake, value
        elif isinstance(fake, list | tuple | dict):
            for at in fake if isinstance(fake, dict) else range(len(fake)):
                self._bind(fake[at], value[at])

    def _value(self, fake: Any) -> Any:
        if not isinstance(fake, torch.Tensor):
            return (
                Unsupported("it takes a dynamic float")
                if isinstance(fake, torch.SymFloat)
                else fakes.size_of(fake)
            )
        if id(fake) in self._values:
            return self._values[id(fake)][1] or Unsupported("it needs a result that only PyTorch gives")
        if isinstance(fake, torch._subclasses.FakeTensor):
            raise Unsupported("its decomposition makes a tensor out of sight")
        return self._importer.constant(fake)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        result = func(*args, **given[1])
        is_question = func.namespace == "prim" or operator_of(func).startswith(("sym_", "is_"))
        if not is_question and func not in _DROPPED:
            self._bind(result, self._importer.applied(func, *mapped(given, self._value), result, given))
        return result


def _arguments(target: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    positional, named = list(args), dict(kwargs)
    for argument in [own for own in target._schema.arguments if not own.kwarg_only][len(args) :]:
        positional.append(named.pop(argument.name, argument.default_value))
    return positional, named


def _equate_lengths(nodes: Sequence[fx.Node]) -> None:
    """PyTorch doesn't note that an attention has as many values as keys."""
    for node in nodes:
        if node.op == "call_function" and operator_of(node.target) in FUSED:
            keys, values = (x.meta["val"].shape[-2] for x in node.args[1:3])
            if torch._guards.TracingContext.try_get():
                torch._check(keys == values)


def _are_tensors(values: Sequence[Any]) -> bool:
    return all(isinstance(x, Value) for x in values)


def _bytes(tensors: Sequence[Like | Value]) -> int:
    return sum(int(torch.Size(x.shape).numel()) * itemsize(x.dtype) for x in tensors)
