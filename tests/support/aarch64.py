"""Runs a CPU kernel for AArch64 under qemu-user."""

import subprocess

import numpy as np

from tunery_backends.cpu.compiler import library_of

_MAIN = """
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {{ void* data; int32_t device[2], ndim; uint8_t code, bits; uint16_t lanes;
                 int64_t *shape, *strides; uint64_t offset; }} Tensor;
typedef struct {{ int32_t type, padding; void* value; }} Any;

static void* allocate(int kind, int id, uint64_t bytes, int code, int bits) {{
  return aligned_alloc(64, (bytes + 63) / 64 * 64);
}}
static int release(int kind, int id, void* memory) {{ free(memory); return 0; }}
void *__TVMBackendAllocWorkspace = allocate, *__TVMBackendFreeWorkspace = release;
void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int count) {{
  for (int i = 0; i < count; i++) fputs(parts[i], stderr);
}}
int __tvm_ffi_kernel(void*, Any*, int32_t, Any*);

int main(void) {{
  Tensor tensors[] = {{{tensors}}};
  size_t bytes[] = {{{sizes}}}, count = sizeof bytes / sizeof *bytes;
  Any arguments[count], result = {{0}};
  for (size_t i = 0; i < count; i++) {{
    fread(tensors[i].data = malloc(bytes[i]), 1, bytes[i], stdin);
    arguments[i] = (Any){{7, 0, &tensors[i]}};
  }}
  if (__tvm_ffi_kernel(0, arguments, count, &result)) return 1;
  fwrite(tensors[count - 1].data, 1, bytes[count - 1], stdout);
}}
"""


def run_on_aarch64(func, target, arguments, folder, cpu):
    """Returns the last argument as the kernel leaves it, and the kernel's assembly."""
    module = library_of(func, target, {}, "kernel")
    module.write_to_file(str(folder / "kernel.o"))
    tensors = (
        f"{{0, {{1, 0}}, {a.ndim}, {'iuf'.index(a.dtype.kind)}, {8 * a.itemsize}, 1, "
        f"(int64_t[]){{{', '.join(map(str, a.shape))}}}}}"
        for a in arguments
    )
    main = _MAIN.format(tensors=", ".join(tensors), sizes=", ".join(str(a.nbytes) for a in arguments))
    (folder / "main.c").write_text(main)
    link = ["aarch64-linux-gnu-gcc", "-w", "-static", "main.c", "kernel.o", "-lm", "-o", "kernel"]
    subprocess.run(link, cwd=folder, check=True)
    data = b"".join(a.tobytes() for a in arguments)
    ran = subprocess.run(
        ["qemu-aarch64", "-cpu", cpu, "kernel"], cwd=folder, input=data, stdout=subprocess.PIPE, check=True
    )
    return np.frombuffer(ran.stdout, arguments[-1].dtype).reshape(arguments[-1].shape), module.inspect_source(
        "asm"
    )
