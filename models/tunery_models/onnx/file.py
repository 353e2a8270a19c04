"""Reads an ONNX file and works out its inputs' shapes."""

import importlib
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunery_core import limits
from tunery_core.errors import BadInput
from tunery_core.tensors import Array
from tunery_models.checking.inputs import by_position
from tunery_models.lowering import last_line
from tunery_models.onnx.extents import Extent, identifiers, terms_of

if TYPE_CHECKING:
    from tunery_models.onnx.source import OnnxSource

Shapes = Mapping[str, Sequence[int]]


def parse_shapes(texts: Iterable[str]) -> dict[str, list[int]]:
    """Reads `batch=1,tokens=16,128` and `image=1x3x224x224`. ONNX allows any text as a name."""
    shapes: dict[str, list[int]] = {}
    entry = r"\s*([^=,]+?)\s*=\s*(\d{1,19}(?:\s*[x,]\s*\d{1,19})*)\s*(?:,|$)"
    for text in texts:
        if len(text) > 4096 or not re.fullmatch(f"(?:{entry})+", text):
            raise BadInput(f"shape {text[:80]!r} is not of the form batch=1 or image=1x3x224x224")
        for name, extents in re.findall(entry, text):
            if name in shapes:
                raise BadInput(f"shape gives {name} twice")
            shapes[name] = [int(extent) for extent in re.split("[x,]", extents)]
    return shapes


def load_onnx(path: Path, shapes: Shapes, inputs: Mapping[str, Array] | None = None) -> "OnnxSource":
    """`shapes` has whole shapes by the names of inputs, and sizes by the names of dimensions.

    A dimension with several sizes stays symbolic.
    The caller's `inputs` give their own shapes, and the values of any that decide a shape or an axis.
    """
    model, inputs = _read(path), inputs or {}
    from tunery_models.onnx.source import OnnxSource

    return OnnxSource.of(model, *_input_shapes(model, shapes, inputs), inputs)


@dataclass(frozen=True)
class Outline:
    # Of its inputs and their dimensions: those that a shape may give sizes for.
    names: frozenset[str]
    weight_files: list[Path]


def outline_of(path: Path) -> Outline:
    model = _without_weight_files(path)
    dimensions = (dim.dim_param for given in model.graph.input for dim in given.type.tensor_type.shape.dim)
    names = frozenset({*(given.name for given in model.graph.input), *dimensions})
    return Outline(names, [path.parent / location for location in sorted(set(_locations(model)))])


def _locations(message: Any) -> Iterator[str]:
    """A tensor may lie anywhere: in an attribute, a subgraph or a function."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(part)


def _without_weight_files(path: Path) -> Any:
    try:
        for package in ("onnx", "onnxruntime"):
            importlib.import_module(package)
    except ImportError:
        raise BadInput("reading ONNX needs the onnx extra: pip install 'tunery[onnx]'") from None
    import onnx

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise BadInput(f"can't read it: {error.strerror}") from None
    except Exception:
        raise BadInput("it is not an ONNX model, or it is cut short") from None
    # The list of operator sets comes last in the file.
    if not model.graph.output or not model.opset_import:
        raise BadInput("it is not an ONNX model, or it is cut short")
    return model


def _read(path: Path) -> Any:
    model = _without_weight_files(path)
    import onnx.inliner

    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise BadInput(f"its weights are in another file, which can't be read: {last_line(error)}") from None
    try:
        return onnx.inliner.inline_local_functions(model, convert_version=True) if model.functions else model
    except Exception as error:
        raise BadInput(f"its functions can't be inlined: {last_line(error)}") from error


def _input_shapes(
    model: Any, shapes: Shapes, inputs: Mapping[str, Array]
) -> tuple[dict[str, list[Extent]], dict[str, list[int]]]:
    """Also returns the sizes to tune for, by the name of each symbolic dimension."""
    weights = {weight.name for weight in model.graph.initializer}
    declared = {given.name: _declared(given) for given in model.graph.input if given.name not in weights}
    listing = "its inputs are " + ", ".join(
        f"{name} ({' x '.join(str(d or '?') for d in dims) if dims is not None else 'any shape'})"
        for name, dims in declared.items()
    )
    named = {dim for dims in declared.values() for dim in dims or () if isinstance(dim, str)}
    sizes, varying, whole = _given_sizes(shapes, declared, named, listing)
    by_position(list(declared), inputs)
    for name, array in inputs.items():
        _check_input(name, array.shape, whole.get(name, declared[name]), sizes)
    whole |= {name: list(array.shape) for name, array in inputs.items()}
    sums = {dim: terms for dim in named if (terms := terms_of(dim, named))}
    missing: dict[str, str] = {}
    for name, dims in declared.items():
        if name not in whole and (dims is None or 0 in dims):
            missing[name] = "x".join(str(d if isinstance(d, int) and d else 1) for d in dims or (1, 1))
        elif name not in whole:
            unknown = (dim for dim in dims or () if isinstance(dim, str) and dim not in sizes)
            missing |= {dim: "1" for dim in unknown if dim not in varying and dim not in sums}
    if missing:
        example = ",".join(f"{name}={size}" for name, size in missing.items())
        raise BadInput(f"{listing}; give the sizes to tune for, such as --shape {example}")
    symbols = identifiers(varying)

    def extent(dim: int | str, given: int | None) -> Extent:
        terms = sums.get(str(dim), ())
        if dim in varying or any(term in varying for term in terms):
            terms = (dim,) if dim in varying else terms
            return tuple(symbols[str(term)] if term in varying else sizes.get(term, term) for term in terms)
        if given is not None:
            return given
        return sizes[dim] if dim in sizes else sum(int(sizes.get(term, term)) for term in terms or (dim,))

    def extents(name: str) -> list[Extent]:
        pairs = itertools.zip_longest(declared[name] or (), whole.get(name, ()))
        return [extent(dim or 0, given) for dim, given in pairs]

    return {name: extents(name) for name in declared}, {symbols[dim]: each for dim, each in varying.items()}


def _given_sizes(
    shapes: Shapes, declared: Mapping[str, list[int | str] | None], named: Collection[str], listing: str
) -> tuple[dict[int | str, int], dict[str, list[int]], dict[str, list[int]]]:
    """The dimensions with one size, those with several, and the inputs whose whole shape is given."""
    sizes, varying, whole = dict[int | str, int](), dict[str, list[int]](), dict[str, list[int]]()
    for name, extents in shapes.items():
        if name not in declared and name not in named:
            raise BadInput(f"shape names {name}, which is neither an input nor a dimension; {listing}")
        if not all(0 < extent <= limits.BUFFER_ELEMENTS for extent in extents):
            raise BadInput(f"shape: each size of {name} must be from 1 to {limits.BUFFER_ELEMENTS}")
        dims = declared.get(name)
        # An input and a dimension may have one name.
        if name in named and len(dims or ()) != len(extents):
            dims, extents = [name], sorted(set(extents))
            if len(extents) > 1:
                varying[name] = extents
                continue
        elif dims is not None and len(dims) != len(extents):
            raise BadInput(f"shape gives {name} {len(extents)} dimensions; {listing}")
        else:
            whole[name] = list(extents)
        for dim, extent in zip(dims or (), extents, strict=False):
            if dim and (sizes.setdefault(dim, extent) if isinstance(dim, str) else dim) != extent:
                raise BadInput(f"shape gives {name} the size {extent} where it has {sizes.get(dim, dim)}")
    if both := [name for name in varying if name in sizes]:
        raise BadInput(
            f"shape gives {both[0]} several sizes, and in an input's shape the one size {sizes[both[0]]}"
        )
    if math.prod(map(len, varying.values())) > limits.SHAPES:
        raise BadInput(f"shape: more than {limits.SHAPES} combinations of sizes")
    return sizes, varying, whole


def _check_input(
    name: str, shape: Sequence[int], dims: Sequence[int | str] | None, sizes: dict[int | str, int]
) -> None:
    """Its named dimensions go into `sizes`."""
    pairs = zip(dims or (), shape, strict=False)
    extents = [sizes.setdefault(dim, n) if isinstance(dim, str) else dim or n for dim, n in pairs]
    if dims is not None and (len(dims), extents) != (len(shape), list(shape)):
        wanted = ", ".join(str(sizes.get(dim, dim or "?")) for dim in dims)
        raise BadInput(f"the input {name} has the shape {list(shape)}, and the model takes [{wanted}]")


def _declared(given: Any) -> list[int | str] | None:
    """Each dimension is a size, a name, or 0 where it has neither. None where even the rank is open."""
    if not given.type.tensor_type.elem_type:
        raise BadInput(f"its input {given.name} is not a tensor")
    tensor = given.type.tensor_type
    return (
        [dim.dim_param or max(dim.dim_value, 0) for dim in tensor.shape.dim]
        if tensor.HasField("shape")
        else None
    )
