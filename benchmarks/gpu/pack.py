"""Packs a bundle for a GPU machine that has Python and NumPy, but neither TVM nor a network.

.venv/bin/python -m benchmarks.gpu.pack                       every workload of benchmarks/workloads
.venv/bin/python -m benchmarks.gpu.pack softmax sum_rows --top 16
"""

import argparse
import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
import zipapp
from pathlib import Path

from benchmarks.gpu.entries import entries
from benchmarks.gpu.manifest import Entry, Manifest, Stored
from tunery_backends.cuda.stopwatch import FLUSH_SOURCE
from tunery_core.cuda.nvrtc import compile_source
from tunery_core.cuda.program import CudaModule, Program
from tunery_core.errors import Error, summarize
from tunery_core.gpus import catalogue, catalogue_device

ROOT = Path(__file__).parents[2]
MOST_BYTES = 40_000_000
# From the checkout to the bundle. The last two serve only a rehearsal.
_CODE = {
    "core/tunery_core": "tunery_core",
    "backends/tunery_backends": "tunery_backends",
    "worker/tunery_worker": "tunery_worker",
    "benchmarks/gpu": "benchmarks/gpu",
    "emulator/tunery_emulator": "tunery_emulator",
    "tests/support/standin": "tests/support/standin",
}
_WHEELS = (
    *("pydantic", "pydantic-core", "annotated-types", "typing-extensions", "typing-inspection"),
    *("ml-dtypes", "cuda-bindings", "cuda-pathfinder"),
)
_PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux_2_17", "manylinux2014")


def add_code(folder: Path) -> None:
    for origin, place in _CODE.items():
        shutil.copytree(ROOT / origin, folder / place, ignore=shutil.ignore_patterns("__pycache__"))
    # Without these, a stray package of the same name on the GPU machine would be imported instead.
    for package in ("benchmarks", "tests", "tests/support"):
        (folder / package / "__init__.py").touch()
    shutil.copy(ROOT / "benchmarks/gpu/unpack.py", folder / "__main__.py")


def add_wheels(folder: Path, python: str, machine: str) -> None:
    """The releases that are installed here, since those are what the tests ran on."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--no-deps"]
    command += ["--only-binary=:all:", f"--python-version={python}", f"--dest={folder / 'wheels'}"]
    command += [f"--platform={platform}_{machine}" for platform in _PLATFORMS]
    command += [f"{name}=={importlib.metadata.version(name)}" for name in _WHEELS]
    if (done := subprocess.run(command, stderr=subprocess.PIPE, text=True)).returncode:
        raise SystemExit(f"{done.stderr}pip could not get the wheels for Python {python} on {machine}")
    (folder / "wheels/for").write_text(f"Python {python} on {machine}")


def add_workloads(folder: Path, paths: list[Path], gpu: str, sizes: list[int], top: int) -> Manifest:
    device = catalogue_device(gpu)
    found: list[Entry] = []
    left_out = {}
    for path in paths:
        try:
            for entry in entries(path, device, sizes, top, folder):
                found.append(entry)
                print(_describe(entry), flush=True)
        except (Error, RuntimeError, ValueError) as error:
            left_out[path.name] = summarize(error)
            print(f"{path.name} is left out: {left_out[path.name]}", flush=True)
    flush = CudaModule(FLUSH_SOURCE, compile_source(FLUSH_SOURCE, device.isa), lambda _: Program(launches=()))
    manifest = Manifest(
        planned_for=device.name,
        arch=catalogue()[gpu].arch,
        versions={name: importlib.metadata.version(name) for name in ("apache-tvm", "nvidia-cuda-nvrtc")}
        | {"commit": _commit()},
        flush=Stored.save(folder, flush, []),
        entries=found,
        left_out=left_out,
    )
    manifest.write(folder)
    return manifest


def _describe(entry: Entry) -> str:
    built = [contestant.side for contestant in entry.contestants if contestant.module]
    faults = "".join(f"\n  {c.side}: {c.verdict.message}" for c in entry.contestants if c.verdict)
    counts = f"{built.count('tunery')} candidates, {built.count('dlight')} by dlight"
    return f"{entry.name}{entry.shape or ''}: {counts}{faults}"


def _commit() -> str:
    if not shutil.which("git"):
        return "unknown"
    done = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True
    )
    return done.stdout.strip() or "unknown"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help="by default, all in the folder")
    parser.add_argument("--workloads", type=Path, default=ROOT / "benchmarks/workloads", metavar="FOLDER")
    parser.add_argument("--output", type=Path, default=ROOT / "dist/gpu-benchmark.pyz")
    parser.add_argument("--gpu", choices=catalogue(), default="h100")
    parser.add_argument("--top", type=int, default=8, help="candidates for each workload")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 16, 256, 4096], help="of symbolic ones")
    parser.add_argument("--python", default="3.12", help="the GPU machine's")
    parser.add_argument("--machine", choices=("x86_64", "aarch64"), default="x86_64")
    options = parser.parse_args()
    known = {path.stem: path for path in sorted(options.workloads.rglob("*.py"))}
    if (unknown := set(options.names) - known.keys()) or not known:
        parser.error(f"{options.workloads} has no workload {', '.join(sorted(unknown))}".strip())
    if min(options.top, *options.sizes) < 1:
        parser.error("--top and --sizes must be at least 1")

    with tempfile.TemporaryDirectory() as scratch:
        folder, paths = Path(scratch), [known[name] for name in dict.fromkeys(options.names or known)]
        add_code(folder)
        add_wheels(folder, options.python, options.machine)
        if not add_workloads(folder, paths, options.gpu, options.sizes, options.top).entries:
            raise SystemExit("no workload could be packed")
        options.output.parent.mkdir(parents=True, exist_ok=True)
        zipapp.create_archive(folder, options.output, compressed=True)
    size = options.output.stat().st_size
    print(f"{options.output}: {size / 1e6:.1f} MB")
    if size > MOST_BYTES:
        raise SystemExit(f"that is over {MOST_BYTES / 1e6:.0f} MB; pack fewer workloads or lower --top")


if __name__ == "__main__":
    main()
