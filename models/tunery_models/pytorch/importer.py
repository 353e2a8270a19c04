"""From a graph of ATen's operators, which write to nothing but by a last `copy_`, to values."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from tunery_core.arrays import as_array
from tunery_models.bands import band_in
from tunery_models.lowering import last_line
from tunery_models.pytorch import fakes
from tunery_models.pytorch.decomposing import METADATA_CHECK, Decomposing
from tunery_models.pytorch.decompositions import decomposition_of
from tunery_models.pytorch.listing import Ref, in_order, label, mapped, operator_of
from tunery_models.pytorch.loops.sizes import tidy
from tunery_models.pytorch.loops.values import (
    Kind,
    Like,
    Unsupported,
    Value,
    broadcast,
    copy,
    full,
    next_number,
)
from tunery_models.pytorch.operators import converter_of
from tunery_models.pytorch.operators.attention import FUSED
from tunery_models.pytorch.operators.creation import band
from tunery_models.pytorch.recipes import Recipes

aten = torch.ops.aten
_MOST_DEPTH = 12
# Their schemas don't say so.
_HIDDEN_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
_BY_ADDRESS = (aten.as_strided.default, aten.as_strided_scatter.default)
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int)


def is_view(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and (target.is_view or target in _HIDDEN_VIEWS)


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
        self._folds = device.type == "cpu"
        nodes = in_order(module)
        self.placeholders = [node for node in nodes if node.op == "placeholder"]
        _equate_lengths(nodes)
        # A decomposition may fix a size, or equate two. The values before it would spell those the old way.
        sizes = None
        while sizes != (sizes := [fakes.spelling(node.meta.get("val")) for node in self.placeholders]):
            self._import(nodes, weights)

    def _import(self, nodes: Sequence[fx.Node], weights: Collection[int]) -> None:
        self.values: dict[fx.Node, Any] = {}
        # By the position of each input that is a tensor, its elements without those that it repeats.
        self.inputs: dict[int, Value] = {}
        self.writes: dict[int, Value] = {}
        # Why each operator that stays in PyTorch does, by its label.
        self.failures: dict[str, str] = {}
        self.recipes = Recipes(len(self.placeholders), weights)
        self._known: dict[Any, Any] = {}
        self._origin, self._depth = "", 0
        written = {node.args[0] for node in nodes if node.target is aten.copy_.default}
        for position, node in enumerate(nodes):
            self._origin = label(node)
            try:
                if node.op == "placeholder":
                    self.values[node] = self._input(
                        node, position, position in weights and node not in written
                    )
                else:
                    self.values[node] = self._node(node)
            except Unsupported as why:
                if node.op == "call_function":
                    self.failures[label(node)] = str(why)
                self.values[node] = mapped(node.meta.get("val"), self._unknown)

    def _unknown(self, fake: Any) -> Any:
        """A result of PyTorch's own, so that the operators after it can be tried."""
        try:
            if not isinstance(fake, torch.Tensor):
                return fakes.number_of(fake)
            like = self._like(fake)
        except Unsupported as why:
            return why
        return Value(Kind.GIVEN, like.shape, like.dtype)

    def _like(self, fake: Any) -> Like:
        if fake.device != self._device and not self._is_exported:
            raise Unsupported(f"one of its tensors is on {fake.device}")
        return fakes.like_of(fake)

    def _input(self, node: fx.Node, position: int, is_weight: bool) -> Any:
        if node in self._fixed:
            return self._constant(self._fixed[node])
        if not isinstance(fake := node.meta.get("val"), torch.Tensor):
            return fakes.number_of(fake)
        like = self._like(fake)
        if self._is_exported:
            return self.inputs.setdefault(position, Value(Kind.GIVEN, like.shape, like.dtype))
        axes = zip(like.shape, fakes.strides(fake), strict=True)
        shape = tuple(1 if step == 0 and n != 0 else n for n, step in axes)
        own = self.inputs[position] = Value(Kind.GIVEN, shape, like.dtype, order=fakes.order_of(fake))
        if is_weight and self._folds and shape == like.shape:
            own.recipe = Ref(position)
        return broadcast(own, like.shape)

    def _constant(self, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            is_plain = isinstance(tensor, int | float | str | None)
            return tensor if is_plain else Unsupported("it takes a function")
        like = fakes.like_of(tensor) if tensor.ndim == 0 else self._like(tensor)
        # A mask is arithmetic on indices. A weight stays data whatever it holds, so models share kernels.
        may_be_mask = tensor.ndim != 1 and not isinstance(tensor, torch.nn.Parameter)
        with _disable_current_modes():
            found = band_in(as_array(tensor)) if may_be_mask and not tensor.is_meta else None
            recipe = self.recipes.of_constant(tensor.detach(), is_data=not found)
        if found:
            value = band(like, found.inside, found.outside, found.first, found.stop)
        else:
            value = Value(Kind.GIVEN, like.shape, like.dtype, order=fakes.order_of(tensor))
        value.recipe = recipe
        return value

    def _node(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return self._constant(operator.attrgetter(str(node.target))(self._module))
        fake = node.meta.get("val")
        if node.target is METADATA_CHECK:
            return None
        if isinstance(fake, _NUMBERS) and "scalar" not in str(node.target):
            return fakes.number_of(fake)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            if args[0][args[1]] is None and node.users and fake is not None:
                self.failures.setdefault(label(node.args[0]), f"its result {args[1]} is needed")
            return args[0][args[1]] or mapped(fake, self._unknown)
        is_write = node.target is aten.copy_.default and node.args[0] in self.placeholders
        if is_write and all(isinstance(x, Value) for x in args[:2]):
            new = self._applied(aten.copy.default, args, {}, fake, None)
            self.writes[self.placeholders.index(node.args[0])] = new
            return new
        given = fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
        return self._applied(node.target, args, kwargs, fake, given)

    def _applied(self, target: Any, args: Any, kwargs: Any, fake: Any, given: Any) -> Any:
        """`fake` is PyTorch's idea of the result, and `given` that of the arguments."""
        _refuse_effects(target)
        spelled = mapped((args, kwargs), _spelled)
        likes = mapped(fake, lambda x: self._like(x) if isinstance(x, torch.Tensor) else None)
        if likes is None:
            raise Unsupported("it is a check, or its result is no tensor")
        if (key := (target, repr(spelled))) not in self._known:
            results = [x for x in (likes if isinstance(likes, list | tuple) else [likes]) if x]
            recipe = (
                self.recipes.of_call(target, args, kwargs, results, is_view(target)) if self._folds else None
            )
            first, lowered = next_number(), None
            if is_view(target) or not self.recipes.needs_data(recipe):
                try:
                    lowered = self._lowered(target, args, kwargs, likes, given)
                except Unsupported:
                    if not recipe:
                        raise
            self._known[key] = self._results(target, lowered, fake, recipe, first)
        return self._known[key]

    def _results(self, target: Any, lowered: Any, fake: Any, recipe: Ref | None, first: int) -> Any:
        """Only the operator's own values are changed, which are those with numbers above `first`."""
        if isinstance(fake, list | tuple):
            return [
                self._results(
                    target, lowered and lowered[at], own, recipe and self.recipes.of_part(recipe, at), first
                )
                for at, own in enumerate(fake)
            ]
        if not isinstance(fake, torch.Tensor):
            return None
        like, order = fakes.like_of(fake), fakes.order_of(fake)
        if recipe and not (lowered and (lowered.transparent or is_view(target))):
            return Value(Kind.GIVEN, like.shape, like.dtype, order=order, recipe=recipe, origin=self._origin)
        if 0 in like.shape:
            lowered = full(like.shape, like.dtype, 0)
        if lowered is None:
            return None
        if lowered.dtype != like.dtype or not fakes.may_be_equal(lowered.shape, like.shape):
            raise Unsupported("its decomposition gives another type")
        if is_view(target) and (lowered.number < first or lowered.kind is Kind.GIVEN):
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
        why = Unsupported(f"Tunery has no formula for {operator_of(target)}")
        if converter := converter_of(target):
            try:
                positional, named = _arguments(target, args, kwargs)
                if target in _BY_ADDRESS:
                    positional[-1], named["order"] = self._addresses(given[0][0], positional[-1])
                return converter(likes, *positional, **named)
            except Unsupported as own:
                why = own
            except (TypeError, ValueError, OverflowError) as error:
                why = Unsupported(f"its converter doesn't take these arguments: {last_line(error)}")
        if given is None or self._depth > _MOST_DEPTH or not (decomposition := decomposition_of(target)):
            raise why
        self._depth += 1
        try:
            return Decomposing(self._applied, self._constant).results(decomposition, (args, kwargs), given)
        except Unsupported:
            if converter:
                raise why from None
            raise
        except Exception as error:
            raise Unsupported(f"its decomposition fails: {last_line(error)}") from error
        finally:
            self._depth -= 1

    def _addresses(self, fake: Any, offset: Any) -> tuple[Any, tuple[int, ...]]:
        """An offset into a tensor's storage as one into the tensor, and the order of that one's axes."""
        order = fakes.order_of(fake)
        if not fakes.is_dense(fakes.like_of(fake).shape, fakes.strides(fake), order):
            raise Unsupported("it may reach the gaps in its operand")
        given = (node.meta.get("val") for node in self.placeholders)
        is_input = any(isinstance(x, torch.Tensor) and torch._C._is_alias_of(x, fake) for x in given)
        if is_input and offset is not None:
            raise Unsupported("its result depends on where an input lies in its storage")
        return 0 if offset is None else tidy(offset - fakes.size_of(fake.storage_offset())), order


def _refuse_effects(target: Any) -> None:
    if not isinstance(target, torch._ops.OpOverload) or target.namespace not in ("aten", "prims"):
        raise Unsupported("it is none of PyTorch's own operators")
    if target._schema.is_mutable:
        raise Unsupported("it writes to its operand")
    if torch.Tag.nondeterministic_seeded in target.tags and operator_of(target) not in FUSED:
        raise Unsupported("it draws random numbers")


def _spelled(argument: Any) -> Any:
    """So that calls with the same arguments have the same `repr`."""
    if isinstance(argument, Unsupported):
        raise Unsupported(str(argument))
    return ("value", argument.number) if isinstance(argument, Value) else argument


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
