"""A tuned model as a shared library, with a few lines that run it on TVM's runtime alone."""

from pathlib import Path

import tvm
from tvm import relax

from tunery.coverage import sample_of
from tunery.models.graph import Module, dimensions
from tunery.models.lowering import last_line
from tunery.models.report import ModelReport
from tunery.shipping.cuda import export_with_cubin
from tunery.shipping.folder import loader_of, plain_name, replacing
from tunery.shipping.loader import loading
from tunery_core.cuda.lowering import model_pipeline, source_only
from tunery_core.cuda.nvrtc import compile_source
from tunery_core.cuda.unpacking import with_definitions
from tunery_core.errors import Error, TuningFailed

_LOADER = '''"""Runs a model that was tuned by Tunery. It needs only NumPy and the runtime of TVM {version}.

Kernels with a verified schedule: {verified} of {kernels}{how}. Any others have TVM's default one.
"""

{loading}
from tvm.runtime import Tensor, device, tensor
from tvm.runtime.vm import VirtualMachine

# Name, shape and dtype, in the order in which the model takes them.
INPUTS = {inputs!a}

DEVICE = device({device!r})
machine = VirtualMachine(load({library!r}), DEVICE)


def run(*arrays):
    """From NumPy arrays to a list of them, one for each output."""
    threads_with_a_pool().add(threading.get_ident())
    outputs = machine["main"](*(tensor(array, DEVICE) for array in arrays))
    parts = [outputs] if isinstance(outputs, (Tensor, tuple, int)) else outputs
    return [part.numpy() if isinstance(part, Tensor) else np.array(part) for part in parts]


if __name__ == "__main__":
    for output in run(*(np.ones(shape, dtype) for _, shape, dtype in INPUTS)):
        print(output.dtype, output.shape)
'''


def save_model(tuned: Module, report: ModelReport, folder: Path, name: str) -> Path:
    """Its shapes must be fixed. Returns the loader."""
    if not (results := [kernel.result for kernel in report.kernels if kernel.result]):
        raise TuningFailed("no kernel has a verified schedule, so no library was written")
    name, on_gpu = plain_name(name), results[0].target["kind"] == "cuda"
    library = f"lib{name}.so"
    text = _LOADER.format(
        version=tvm.__version__,
        verified=len(results),
        kernels=len(report.kernels),
        how=f", never timed, and checked in the emulator{sample_of(results)}"
        * (results[0].verified_on == "emulator"),
        loading=loading(results[0]),
        inputs=[
            (str(p.name), tuple(map(int, dimensions(p) or ())), str(p.ty.dtype)) for p in tuned["main"].params
        ],
        device="cuda" if on_gpu else "cpu",
        library=library,
    )
    with replacing(folder, name, results) as staging:
        try:
            source = (_export_for_gpu if on_gpu else _export_for_cpu)(tuned, (staging / library).absolute())
        except (RuntimeError, ValueError) as error:
            raise Error(f"can't build a library for {results[0].device}: {last_line(error)}") from error
        (staging / f"{name}.{'cu' if on_gpu else 's'}").write_text(source, "utf-8")
        (staging / f"{name}.scheduled.py").write_text(f"{tuned.script()}\n", "utf-8")
        loader_of(staging, name).write_text(text, "utf-8")
    return loader_of(folder, name)


def _export_for_cpu(tuned: Module, path: Path) -> str:
    """Returns the generated source."""
    built = relax.build(tuned, tuned.attrs["target"]).mod
    built.export_library(str(path))
    return str(built.imports[0].inspect_source("asm"))


def _export_for_gpu(tuned: Module, path: Path) -> str:
    """Left to itself, TVM would compile the source with fast math, which no check has seen."""
    target = tuned.attrs["target"]
    with source_only():
        built = relax.build(tuned, target, tir_pipeline=model_pipeline()).mod
    stored = str(built.imports[0].imports[0].inspect_source())
    source = with_definitions(stored)
    cubin = compile_source(source, str(target.attrs["arch"])).cubin
    export_with_cubin(built, stored, cubin, path)
    return source
