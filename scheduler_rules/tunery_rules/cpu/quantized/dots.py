"""The instruction that multiplies a vector of codes by one word of activations, on each instruction set."""

from dataclasses import dataclass

from tvm import tirx

from tunery_core.devices import INSTRUCTION_SETS, Device
from tunery_core.ir import dtype_of
from tunery_core.nodes import Expr

# For x86, by the bytes of a vector: sums of pairs of bytes' products in 16 bits, and of int16s' in 32.
_BYTE_PAIRS = {
    16: "llvm.x86.ssse3.pmadd.ub.sw.128",
    32: "llvm.x86.avx2.pmadd.ub.sw",
    64: "llvm.x86.avx512.pmaddubs.w.512",
}
_SHORT_PAIRS = {
    16: "llvm.x86.sse2.pmadd.wd",
    32: "llvm.x86.avx2.pmadd.wd",
    64: "llvm.x86.avx512.pmaddw.d.512",
}
# Eight pairs of products of 15 by -128 fit 16 bits, so nothing saturates.
MOST_NARROW_STEPS, _MOST_NARROW_BITS = 8, 4


@dataclass(frozen=True)
class Dot:
    """Each 32-bit lane takes the sum of `32 / element_bits` products. Activations are signed."""

    lanes: int
    element_bits: int
    # It takes the accumulator too, or the result is added. None is a plain multiplication.
    intrinsic: str | None = None
    accumulates: bool = False
    # Are a byte's codes signed? Otherwise they are counted from the least.
    signed: bool = False

    @property
    def narrow(self) -> bool:
        """Do its sums have 16 bits? They must be `widened` after `MOST_NARROW_STEPS`."""
        return self.element_bits == 8 and not self.accumulates

    @property
    def operations(self) -> int:
        return 1 if self.accumulates or self.intrinsic is None else 2

    def step(self, total: Expr, codes: Expr, word: Expr) -> Expr:
        """`total` and `codes` are vectors of 32-bit words, and so is the result."""
        words = f"int32x{self.lanes}"
        elements = f"int{self.element_bits}x{self.lanes * 32 // self.element_bits}"
        operands = [tirx.reinterpret(elements, x) for x in (codes, tirx.Broadcast(word, self.lanes))]
        if self.intrinsic is None:
            return total + operands[0] * operands[1]
        if self.accumulates:
            return tirx.call_llvm_pure_intrin(words, self.intrinsic, total, *operands)
        if not self.narrow:
            # Without the fence, LLVM adds two products to each other first, and spills their operands.
            total += tirx.call_llvm_pure_intrin(words, self.intrinsic, *operands)
            return tirx.reinterpret(words, fenced(tirx.reinterpret(f"float32x{self.lanes}", total)))
        pairs = tirx.call_llvm_pure_intrin(self._shorts, self.intrinsic, *operands)
        return tirx.reinterpret(words, tirx.reinterpret(self._shorts, total) + pairs)

    def widened(self, total: Expr) -> Expr:
        ones = tirx.Broadcast(tirx.const(1, "int16"), 2 * self.lanes)
        name, shorts = _SHORT_PAIRS[4 * self.lanes], tirx.reinterpret(self._shorts, total)
        return tirx.call_llvm_pure_intrin(f"int32x{self.lanes}", name, shorts, ones)

    @property
    def _shorts(self) -> str:
        return f"int16x{2 * self.lanes}"


def fenced(value: Expr) -> Expr:
    """The same float, at no cost, but LLVM knows nothing of it."""
    return tirx.call_llvm_pure_intrin(dtype_of(value), "llvm.arithmetic.fence", value)


def dot_for(device: Device, bits: int) -> Dot:
    """For weights of so many bits. Every one is exact."""
    level, lanes = INSTRUCTION_SETS[device.isa], device.vector_bytes // 4
    if device.dot_product and level.dot:
        return Dot(lanes, 8, level.dot.intrinsic, True, signed=level.machine == "aarch64" and bits == 8)
    if level.machine != "x86_64":
        return Dot(lanes, 32)
    if bits <= _MOST_NARROW_BITS:
        return Dot(lanes, 8, _BYTE_PAIRS[device.vector_bytes])
    return Dot(lanes, 16, _SHORT_PAIRS[device.vector_bytes])


def permutation_for(device: Device, bits: int) -> str | None:
    """The instruction that looks codes up in a register of floats. It ignores an index's higher bits."""
    names = {"avx512": "llvm.x86.avx512.permvar.sf.512", "avx2": "llvm.x86.avx2.permps"}
    return names.get(device.isa) if 4 << bits <= device.vector_bytes else None
