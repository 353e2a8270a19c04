"""The PTX instructions for which TVM has no call that both does what is needed and parses back."""

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from tunery_core.nodes import Expr, Stmt, Var

SHARED = "(unsigned)__cvta_generic_to_shared"
_C_TYPES = {"void": "void", "int32": "int", "float32": "float", "uint64": "unsigned long long"}


def address(buffer: Var, *indices: Expr) -> Expr:
    return tirx.address_of(tirx.BufferLoad(buffer, list(indices)))


def pointer(buffer: Var, offset: Expr) -> Expr:
    """Unlike an address, it tells TVM that the whole buffer is in use, and asks for no barrier."""
    return tirx.op.tvm_access_ptr(str(buffer.dtype), buffer.data, buffer.elem_offset + offset, 1, 0)


def load_matrices(registers: Expr, row: Expr, transposed: bool) -> Stmt:
    """Four matrices of 8 rows of 16 bytes. Each lane names one row."""
    form = ".trans" if transposed else ""
    return statement(
        f"ldmatrix{form.replace('.', '_')}(void* registers, const void* row)",
        "unsigned* words = (unsigned*)registers;\n  "
        f'asm volatile("ldmatrix.sync.aligned.m8n8.x4{form}.shared.b16 {{%0, %1, %2, %3}}, [%4];"\n'
        '    : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])\n'
        f'    : "r"({SHARED}(row)));',
        registers,
        row,
    )


def copy_async(target: Expr, source: Expr, offset: Expr, size: int, inside: Expr) -> Stmt:
    """From `offset` bytes past `source`. Where `inside` is false it reads nothing, and writes zeros."""
    # Only whole chunks can bypass L1.
    cache = "cg" if size == 16 else "ca"
    return statement(
        f"copy_async_{size}(void* target, const void* source, long long offset, bool inside)",
        f'asm volatile("cp.async.{cache}.shared.global.L2::128B [%0], [%1], {size}, %2;"\n'
        f'    :: "r"({SHARED}(target)), "l"((const char*)source + offset), "r"(inside ? {size} : 0));',
        target,
        source,
        offset,
        inside,
    )


def commit_copies() -> Stmt:
    return statement("commit_copies()", 'asm volatile("cp.async.commit_group;");')


def wait_for_copies(groups_left: int) -> Stmt:
    return statement(
        f"wait_for_copies_{groups_left}()",
        f'asm volatile("cp.async.wait_group {groups_left};" ::: "memory");',
    )


def sync_warp() -> Stmt:
    return statement("sync_warp()", "__syncwarp();")


def statement(head: str, body: str, *arguments: Expr | int) -> Stmt:
    return tirx.Evaluate(function(head, body, *arguments))


def function(head: str, body: str, *arguments: Expr | int, returns: str = "void") -> Expr:
    """A call that carries its own definition."""
    source = f"__device__ __forceinline__ {_C_TYPES[returns]} tunery_{head} {{\n  {body}\n}}\n"
    name = f"tunery_{head.partition('(')[0]}"
    return cuda_func_call(name, *arguments, source_code=source, return_type=returns)
