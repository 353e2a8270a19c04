"""A tuned model as a shared library, with a few lines that run it on TVM's runtime alone."""

from collections.abc import Mapping
from pathlib import Path

import tvm

from tunery.models.report import ModelReport
from tunery.shipping.folder import loader_of, plain_name, replacing
from tunery.shipping.loader import loading
from tunery_backends.registry import backend_of
from tunery_core.coverage import sample_of
from tunery_core.errors import Error, TuningFailed
from tunery_core.tensors import Array
from tunery_models.graph import Module, dimensions
from tunery_models.lowering import last_line

_LOADER = '''"""Runs a model that was tuned by Tunery. It needs only NumPy and the runtime of TVM {version}.

Kernels with a verified schedule: {verified} of {kernels}{how}. Any others have TVM's default one.
"""

{loading}
from tvm.runtime import Tensor, device, tensor
from tvm.runtime.vm import VirtualMachine

# Name, shape and dtype, in the order in which the model takes them.
INPUTS = {inputs!a}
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
    outputs = machine["main"](*(tensor(array, DEVICE) for array in arrays))
    parts = [outputs] if isinstance(outputs, (Tensor, tuple, int)) else outputs
    return [part.numpy() if isinstance(part, Tensor) else np.array(part) for part in parts]


if __name__ == "__main__":
    ones = (np.full(shape, FIXED.get(n, 1), dtype) for n, (_, shape, dtype) in enumerate(INPUTS))
    for output in run(*ones):
        print(output.dtype, output.shape)
'''


def save_model(
    tuned: Module, report: ModelReport, folder: Path, name: str, fixed: Mapping[int, Array] | None = None
) -> Path:
    """Its shapes must be fixed, and so are the values of the inputs in `fixed`. Returns the loader."""
    results = [kernel.result for kernel in report.kernels if kernel.result]
    if not results and any(kernel.job for kernel in report.kernels):
        raise TuningFailed("no kernel has a verified schedule, so no library was written")
    target = dict(tuned.attrs["target"].export())
    # With nothing to tune, only the target says what the library needs.
    device = results[0].device if results else target.get("arch") or target["mcpu"]
    name, backend = plain_name(name), backend_of(target)
    library = f"lib{name}.so"
    text = _LOADER.format(
        version=tvm.__version__,
        verified=len(results),
        kernels=len(report.kernels),
        how=f", never timed, and checked in the emulator{sample_of(results)}"
        * any(result.verified_on == "emulator" for result in results),
        loading=loading(device, target),
        inputs=[
            (str(p.name), tuple(map(int, dimensions(p) or ())), str(p.ty.dtype)) for p in tuned["main"].params
        ],
        fixed={position: value.tolist() for position, value in (fixed or {}).items()},
        device=backend.kind,
        library=library,
    )
    with replacing(folder, name, results) as staging:
        try:
            source = backend.models.export(tuned, (staging / library).absolute())
        except (RuntimeError, ValueError) as error:
            raise Error(f"can't build a library for {device}: {last_line(error)}") from error
        (staging / f"{name}.{backend.suffix}").write_text(source, "utf-8")
        (staging / f"{name}.scheduled.py").write_text(f"{tuned.script()}\n", "utf-8")
        loader_of(staging, name).write_text(text, "utf-8")
    return loader_of(folder, name)
