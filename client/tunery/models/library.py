"""A tuned model as a shared library, with a few lines that run it on TVM's runtime alone."""

from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from tunery.folder import replacing
from tunery.models.contents import contents_of
from tunery_backends.registry import backend_of
from tunery_backends.shipping.loader import loading
from tunery_backends.shipping.manifest import loader_of, plain_name, write_manifest
from tunery_core.coverage import sample_of
from tunery_core.errors import Error, TuningFailed
from tunery_core.ir import scalars
from tunery_core.nodes import Expr
from tunery_models.checking.inputs import Sizes, extent_of
from tunery_models.graph import Module, extent_text
from tunery_models.lowering import last_line

_LOADER = '''"""Runs a model that was tuned by Tunery. It needs only NumPy and the runtime of TVM {version}.

Kernels with a verified schedule: {verified} of {kernels}{how}. Any others have TVM's default one.
"""

{loading}
from tvm.runtime import Tensor, device, tensor
from tvm.runtime.vm import VirtualMachine
from tvm_ffi import Array, Shape

# Name, shape and dtype, in the order in which the model takes them. A dimension that is text may vary.
INPUTS = {inputs!a}
# Sizes that those were tuned for.
SIZES = {sizes!a}
# By position, the inputs that decide a shape or an axis, and the one value that each may have.
FIXED = {fixed!a}

DEVICE = device({device!r})
machine = VirtualMachine(load({library!r}), DEVICE)


def run(*arrays):
    """From NumPy arrays to a list of them, one for each output."""
    for position, value in FIXED.items():
        if position < len(arrays) and np.asarray(arrays[position]).tolist() != value:
            raise ValueError(f"the model was built for {{INPUTS[position][0]}} = {{value}} only")
    threads_with_a_pool().add(threading.get_ident())
    if len(arrays) != len(INPUTS):
        raise ValueError(f"the model takes {{len(INPUTS)}} inputs, not {{len(arrays)}}")
    pairs = zip(arrays, INPUTS)
    return _arrays(machine[{entry!r}](*(_argument(value, dtype) for value, (_, _, dtype) in pairs)))


def _argument(value, dtype):
    if dtype == "shape":
        return Shape(value)
    if isinstance(value, (list, tuple)) and dtype is None:
        return [_argument(field, None) for field in value]
    return value if dtype in ("scalar", None) and not isinstance(value, np.ndarray) else tensor(value, DEVICE)


def _arrays(output):
    if isinstance(output, (Array, list)):
        return [array for part in output for array in _arrays(part)]
    return [output.numpy() if isinstance(output, Tensor) else np.array(output)]


def _example(position, shape, dtype):
    if shape is None:
        raise SystemExit(f"{{INPUTS[position][0]}} has no fixed type; call run() with a value for it")
    sizes = [SIZES.get(extent, extent) for extent in shape]
    if dtype in ("shape", "scalar"):
        return sizes if dtype == "shape" else 1
    return np.full(sizes, FIXED.get(position, 1), dtype)


if __name__ == "__main__":
    for output in run(*(_example(n, shape, dtype) for n, (_, shape, dtype) in enumerate(INPUTS))):
        print(output.dtype, output.shape)
'''


def save_module(tuned: Module, folder: Path, name: str) -> Path:
    """Returns the loader."""
    contents = contents_of(tuned)
    if "target" not in tuned.attrs:
        raise TuningFailed("no kernel has a verified schedule, so no library was written")
    results, sizes = contents.results, dict[str, int]()
    inputs = [(str(p.name), *_described(p.ty, contents.sizes, sizes)) for p in tuned[contents.entry].params]
    target = dict(tuned.attrs["target"].export())
    # With nothing to tune, only the target says what the library needs.
    device = results[0].device if results else target.get("arch") or target["mcpu"]
    name, backend = plain_name(name), backend_of(target)
    library = f"lib{name}.so"
    text = _LOADER.format(
        version=tvm.__version__,
        verified=contents.scheduled,
        kernels=contents.kernels,
        how=f", never timed, and checked in the emulator{sample_of(results)}"
        * any(result.verified_on == "emulator" for result in results),
        loading=loading(device, target),
        entry=contents.entry,
        inputs=inputs,
        sizes=sizes,
        fixed=contents.fixed,
        device=backend.kind,
        library=library,
    )
    with replacing(folder, name) as staging:
        try:
            source = backend.models.export(tuned, (staging / library).absolute())
        except (RuntimeError, ValueError) as error:
            raise Error(f"can't build a library for {device}: {last_line(error)}") from error
        (staging / f"{name}.{backend.suffix}").write_text(source, "utf-8")
        (staging / f"{name}.scheduled.py").write_text(f"{tuned.script()}\n", "utf-8")
        loader_of(staging, name).write_text(text, "utf-8")
        write_manifest(results, staging, name)
    return loader_of(folder, name)


def _described(kind: Any, tuned_for: Sizes, sizes: dict[str, int]) -> tuple[Any, str | None]:
    """An input's shape and dtype, for the loader. The dimensions that may vary go into `sizes`."""

    def dimension(extent: Expr) -> int | str:
        size = extent_of(extent, tuned_for)
        if not scalars(extent):
            return size
        sizes[text := extent_text(extent)] = size
        return text

    if isinstance(kind, tvm.ir.PrimType):
        return (), "scalar"
    is_shape = isinstance(kind, relax.ShapeType)
    if not is_shape and not (isinstance(kind, relax.TensorType) and kind.dtype):
        return None, None
    extents = getattr(kind if is_shape else kind.shape, "values", None)
    return None if extents is None else tuple(map(dimension, extents)), "shape" if is_shape else str(
        kind.dtype
    )
