"""The functions and models in the files that a command was given, each with its sizes and its names."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunery.misses import listed_shapes
from tunery.scripts import is_onnx, read_file
from tunery_backends.shipping.manifest import plain_name
from tunery_core.errors import BadInput
from tunery_core.requests import shapes_for
from tunery_core.script.functions import Function, functions_of
from tunery_core.shapes import parse_shape


@dataclass(frozen=True)
class Subject:
    # What a person is shown: the file, and the function if it has several.
    label: str
    # What its files are called under --output. No other subject has it.
    name: str
    script: str
    parameters: tuple[str, ...]
    # Each stands for all combinations of its sizes.
    shapes: list[dict[str, list[int]]]
    # A build has listed it, so its refusal stops no other.
    listed: bool
    notice: str | None


@dataclass(frozen=True)
class ModelSubject:
    file: Path
    name: str
    # As `--shape` spells it.
    shape: list[str]


def subjects_and_models_in(
    files: Sequence[Path], chosen: Sequence[str] | None, shape: Sequence[str] | None
) -> tuple[list[Subject], list[ModelSubject]]:
    """Among several files, each takes the sizes that it has a name for."""
    models, scripts = list(filter(is_onnx, files)), [file for file in files if not is_onnx(file)]
    if not models:
        return subjects_in(scripts, chosen, shape), []
    if chosen and not scripts:
        raise BadInput("--function picks from a TVMScript module, and an ONNX model is tuned whole")
    if len(files) == 1:
        return [], [ModelSubject(models[0], plain_name(models[0].stem), list(shape or []))]
    from tunery_models.onnx.file import parse_shapes

    sizes, known = parse_shapes(shape or []), list(map(_names_in, models))
    theirs = set[str]().union(*known)
    if not scripts and (unknown := [name for name in sizes if name not in theirs]):
        raise BadInput(f"shape names {', '.join(unknown)}, which none of the models has")

    def spelled(names: Collection[str]) -> list[str]:
        return [f"{name}={','.join(map(str, sizes[name]))}" for name in sizes if name in names]

    functions = (f for file in scripts for f in _functions_in(file)[0] if not chosen or f.name in chosen)
    dimensions = {name for function in functions for name in function.dimensions}
    subjects = subjects_in(scripts, chosen, spelled(sizes.keys() - (theirs - dimensions)))
    stems = distinct_names([*(subject.name for subject in subjects), *(model.stem for model in models)])
    own = zip(models, stems[len(subjects) :], known, strict=True)
    return subjects, [ModelSubject(model, stem, spelled(names)) for model, stem, names in own]


def _names_in(model: Path) -> frozenset[str]:
    from tunery_models.onnx.file import outline_of

    try:
        return outline_of(model).names
    except BadInput as error:
        raise BadInput(f"{model}: {error}") from None


def subjects_in(
    files: Sequence[Path], chosen: Sequence[str] | None, shape: Sequence[str] | None
) -> list[Subject]:
    sizes = parse_shape(shape or [])
    found: list[tuple[str, str, Function]] = []
    listed: dict[Function, list[dict[str, int]]] = {}
    for file in files:
        functions, table = _functions_in(file)
        listed |= {function: table[function.name] for function in functions if function.name in table}
        if len(functions) == 1:
            found.append((str(file), file.stem, functions[0]))
        else:
            found += [(f"{file}:{function.name}", function.name, function) for function in functions]
    names = dict.fromkeys(function.name for _, _, function in found)
    if unknown := [name for name in chosen or [] if name not in names]:
        raise BadInput(f"there is no function {unknown[0]}; --function takes {', '.join(names)}")
    found = [entry for entry in found if not chosen or entry[2].name in chosen]
    if not found:
        return []
    functions = [function for _, _, function in found]
    shapes = shapes_for(functions, sizes)
    stems = distinct_names([stem for _, stem, _ in found])
    return [
        Subject(label, stem, f.script, f.parameters, _overlaid(listed.get(f), own), f in listed, f.notice)
        for (label, _, f), stem, own in zip(found, stems, shapes, strict=True)
    ]


def _overlaid(listed: list[dict[str, int]] | None, given: dict[str, list[int]]) -> list[dict[str, list[int]]]:
    """The command's sizes take the place of the file's."""
    shapes = [{name: [size] for name, size in shape.items()} | given for shape in listed or [{}]]
    return [shape for position, shape in enumerate(shapes) if shape not in shapes[:position]]


def _functions_in(file: Path) -> tuple[list[Function], dict[str, list[dict[str, int]]]]:
    """With the shapes that the file lists. A build that missed nothing lists no function."""
    if is_onnx(file):
        raise BadInput(
            f"{file}: an ONNX model has many kernels; `tunery tune` tunes those that have no result, "
            "and shows the rest"
        )
    try:
        text = read_file(file)
        table = listed_shapes(text)
        return [] if table == {} and "prim_func" not in text else functions_of(text), table or {}
    except BadInput as error:
        raise BadInput(str(error) if str(file) in error.cause else f"{file}: {error}") from None


def distinct_names(texts: Sequence[str]) -> list[str]:
    """Plain ones, which differ even where a file system ignores case."""
    taken: dict[str, str] = {}
    for name in map(plain_name, texts):
        numbered = (plain_name(f"{name[:72]}_{n}") if n > 1 else name for n in range(1, len(texts) + 2))
        free = next(choice for choice in numbered if choice.lower() not in taken)
        taken[free.lower()] = free
    return list(taken.values())
