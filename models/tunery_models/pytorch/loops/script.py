"""Prints a kernel's nests as TVMScript. Kernels that are alike get the very same text."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import sympy

from tunery_models.pytorch.loops.indices import Atom, Axis, Datum, Index
from tunery_models.pytorch.loops.nests import Nest
from tunery_models.pytorch.loops.scalars import Access, Scalar, wide
from tunery_models.pytorch.loops.sizes import Shape, Size, quotient, tidy
from tunery_models.pytorch.loops.values import Value, identity, joined


@dataclass(frozen=True)
class Script:
    text: str
    # The parameters: first the tensors, each in the shape that the script gives it, and then the numbers.
    tensors: tuple[tuple[Value, Shape], ...]
    numbers: tuple[Size, ...]
    # By the script's name for it, each size that it must be tuned for.
    sizes: dict[str, Size]


def script_of(name: str, nests: Sequence[Nest]) -> Script:
    return _Printer(nests).script(name)


def _key(access: Access) -> tuple[Value, Shape]:
    return access.value, tuple(access.shape) or (1,)


class _Printer:
    def __init__(self, nests: Sequence[Nest]) -> None:
        self._nests = nests
        self._scratch = {_key(nest.store): f"t{n}" for n, nest in enumerate(nests[:-1])}
        read = dict.fromkeys(_key(access) for nest in nests for access in nest.accesses()[1:])
        tensors = [*(key for key in read if key not in self._scratch), _key(nests[-1].store)]
        self._tensors = {key: f"p{n}" for n, key in enumerate(tensors)}
        self._axes: dict[Axis, str] = {}
        # The kernel's own symbols, by what each stands for, and PyTorch's in terms of those.
        self._symbols: dict[Size, sympy.Symbol] = {}
        self._solved: dict[Size, Size] = {}
        # A number needs a value to be tuned for only if it bounds a loop or enters an index.
        self._depth, self._is_index, self._in_indices = 0, True, set[sympy.Symbol]()
        extents = dict.fromkeys(n for _, shape in tensors for n in shape if not isinstance(n, int))
        for extent in sorted(extents, key=sympy.count_ops):
            self._size(extent)
        self._dimensions = len(self._symbols)

    def script(self, name: str) -> Script:
        body = [f"{own} = T.sblock_alloc_buffer({self._type(*key)})" for key, own in self._scratch.items()]
        body += [line for number, nest in enumerate(self._nests) for line in self._nest(number, nest)]
        symbols = list(self._symbols.items())
        dimensions, numbers = symbols[: self._dimensions], symbols[self._dimensions :]
        params = [f"{own}: T.Buffer({self._type(*key)})" for key, own in self._tensors.items()]
        lines = [
            *(f'{own} = TypeVar("{own}")' for _, own in dimensions),
            "@T.prim_func(s_tir=True)",
            f"def {name}({', '.join([*params, *(f'{own}: T.int64' for _, own in numbers)])}):",
            *(f"    {line}" for line in ['T.func_attr({"tirx.noalias": True})', *body]),
        ]
        sizes = {str(own): size for size, own in symbols if own in self._in_indices}
        return Script(
            "\n".join(lines) + "\n", tuple(self._tensors), tuple(size for size, _ in numbers), sizes
        )

    def _type(self, value: Value, shape: Shape) -> str:
        return f'({", ".join(map(self._size, shape))},), "{value.dtype}"'

    def _nest(self, number: int, nest: Nest) -> Iterator[str]:
        value, axes = nest.value, nest.axes
        if not any(not axis.reduced for axis in axes):
            axes = [Axis(1), *axes]
        loops = ", ".join(f"i{n}" for n in range(len(axes)))
        self._axes = {axis: f"{'i' if value.target else 'v'}{n}" for n, axis in enumerate(axes)}
        extents = ", ".join(self._size(axis.extent, wide=True) for axis in axes)
        yield f"for {loops} in T.{'grid' if len(axes) > 1 else 'serial'}({extents}):"
        store, formula = self._access(nest.store), nest.formula
        reduces = bool(value.reducer and (value.target or axes[-1].reduced))
        if reduces and value.reducer:
            total = Scalar("{}", value.dtype, (nest.store,)).widened()
            formula = joined(value.reducer, total, formula.to(wide(value.dtype))).to(value.dtype)
        if value.target:
            yield f"    {store} = {self._scalar(formula)}"
            return
        kinds = "".join("R" if axis.reduced else "S" for axis in axes)
        yield f'    with T.sblock("b{number}"):'
        yield f'        {", ".join(self._axes.values())} = T.axis.remap("{kinds}", [{loops}])'
        if reduces and value.reducer:
            yield "        with T.init():"
            yield f"            {store} = {self._scalar(identity(value.reducer, value.dtype))}"
        yield f"        {store} = {self._scalar(formula)}"

    def _scalar(self, part: Scalar | Index | Access) -> str:
        if isinstance(part, Access):
            return self._access(part)
        if isinstance(part, Index):
            self._is_index, before = self._depth > 0, self._is_index
            text, self._is_index = self._index(part), before
            return text
        return part.form.format(*map(self._scalar, part.parts))

    def _access(self, access: Access) -> str:
        name = self._scratch.get(_key(access)) or self._tensors[_key(access)]
        self._depth += 1
        indices = ", ".join(map(self._index, access.indices))
        self._depth -= 1
        return f"{name}[{indices or 0}]"

    def _index(self, index: Index) -> str:
        terms = [self._atom(x) + ("" if n == 1 else f" * {self._size(n)}") for x, n in index.terms]
        if index.offset != 0 or not terms:
            terms.append(self._size(index.offset, wide=not terms))
        return terms[0] if len(terms) == 1 else f"({' + '.join(terms)})"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis):
            return self._axes[atom]
        if isinstance(atom, Datum):
            return self._scalar(atom.scalar)
        return f"({self._index(atom.index)} {atom.operator} {self._size(atom.by)})"

    def _size(self, size: Size, wide: bool = False) -> str:
        size = tidy(size)
        if not isinstance(size, int):
            size = self._in_own_symbols(size)
        if isinstance(size, int):
            return f"T.int64({size})" if wide or abs(size) >= 2**31 else str(size)
        self._in_indices |= size.free_symbols if self._is_index else set()
        return str(size) if size.is_Symbol else f"({_polynomial(size)})"

    def _in_own_symbols(self, size: Size) -> Size:
        """A size that follows from earlier ones is said in those, so that bounds can be proved."""
        if size in self._symbols:
            return self._symbols[size]
        for earlier, own in [(0, 0), *self._symbols.items()]:
            for times in (1, -1, quotient(size, earlier) or 1) if earlier else (1,):
                if self._is_known(rest := self._substituted(size - times * earlier + times * own)):
                    return tidy(rest)
        known = self._substituted(size)
        unknown = known.free_symbols - set(self._symbols.values())
        own = self._symbols[size] = sympy.Symbol(f"n{len(self._symbols)}", integer=True)
        for part, sign in itertools.product(sorted(unknown | known.atoms(sympy.Function), key=str), (1, -1)):
            rest = sympy.expand(known - sign * part)
            if not rest.atoms(sympy.Function) and rest.free_symbols.isdisjoint(unknown):
                self._solved[part] = sign * (own - rest)
        return own

    def _substituted(self, size: Size) -> Size:
        return sympy.expand(sympy.expand(size).xreplace(self._solved))

    def _is_known(self, size: Size) -> bool:
        is_plain = size.is_polynomial() and not size.atoms(sympy.Function)
        return bool(is_plain and size.free_symbols <= set(self._symbols.values()))


def _polynomial(size: Size) -> str:
    if size.is_Pow:
        return " * ".join([_polynomial(size.base)] * int(size.exp))
    if size.is_Add or size.is_Mul:
        parts = size.as_ordered_terms() if size.is_Add else size.as_ordered_factors()[::-1]
        return (" + " if size.is_Add else " * ").join(map(_polynomial, parts))
    return str(size)
