"""Random PyTorch programs. They hold small whole numbers, so that no order of summation moves a result."""

import contextlib
import itertools
import random
import re
from dataclasses import dataclass

import torch
from torch.nn import functional

from tests.support.pytorch import Lowered, assert_as_eager, copies_of

# `x`, `y` and `z` are earlier tensors, `a` and `b` axes of `x`, `n` is from 1 to 3, and `i` from -3 to 3.
_VIEWS = (
    "{x}.transpose({a}, {b})",
    "{x}.permute({order})",
    "{x}.permute({order}).contiguous()",
    "{x}.flatten({a})",
    "{x}.flatten(0, {a})",
    "{x}.unflatten({a}, ({n} + 1, -1))",
    "{x}.unflatten({a}, (-1, 2))",
    "{x}.reshape(-1, {x}.shape[{a}])",
    "{x}.reshape({x}.shape[::-1])",
    "{x}.reshape({y}.shape)",
    "{x}.unsqueeze({a})",
    "{x}[{lead}{i}:]",
    "{x}[{lead}:{i}]",
    "{x}[{lead}{n} - 1 :: {m}]",
    "{x}[{lead}{x}.shape[{a}] // 2 :]",
    "{x}[{lead}{y}.shape[0] - {n} - 2 :]",
    "{x}.select({a}, {i})",
    "{x}.select({a}, {x}.shape[{a}] - {n})",
    "{x}.chunk(2, {a})[{n} % 2]",
    "{x}.diagonal({n} - 2, {a}, {b})",
)
_MOVES = (
    "{x}.flip({a})",
    "{x}.roll({i}, {a})",
    "{x}.unsqueeze({a}).expand(*{x}.shape[:{a}], {n}, *{x}.shape[{a}:]).flatten(0, {b})*1",
    "{x}.repeat_interleave({n}, {a})",
    "{x}.repeat({n}, *[1] * ({x}.ndim - 2), {m})",
    "{x}.unfold({a}, {n}, {m}).clone()",
    "torch.cat([{x}, {y}], {a})",
    "torch.cat([{x}[{lead}{n}:], -{x}, {x}[{lead}:1]], {a})",
    "torch.stack([{x}, {y}], {a})",
    "F.pad({x}, ({i}, {n}, {m} - 1, 0), value={i})",
    "F.pad({x}, ({n}, {m} - 1), mode={edge!r})",
    "{x}.tril({i})",
    "{x}.index_select({a}, places % {x}.shape[{a}])",
    "{x}[{lead}places % {x}.shape[{a}] - 1]",
    "{x}.gather({a}, {y}.long() % {x}.shape[{a}])",
    "{x}.scatter_add({a}, {y}.long() % {x}.shape[{a}], {y})",
    "{x}.index_add({a}, places % {x}.shape[{a}], {x}[{lead}places * 0])",
)
_ARITHMETIC = (
    "{x} + {y}",
    "{x} * {y}",
    "{x} - {y} * {i}",
    "{x} * {x} - {n}",
    "{x}.relu() + {x}.shape[{a}]",
    "torch.where({x} > {y}, {x}, {z})",
    "torch.maximum({x}, {y})",
    "({x}.int() // {n}).float()",
    "{x} + torch.arange({x}.shape[-1])",
    "torch.zeros_like({x})",
    "{x}.sum({a})",
    "{x}.sum(({a}, {b}), keepdim=True)",
    "{x}.sum()",
    "{x} - {x}.amax({a}, keepdim=True)",
    "{x}.argmin({a}).float()",
    "{x}.cumsum({a})",
    "{x}.topk({n}, {a})[0]",
    "{x} @ {y}",
    "{x} @ {y}.mT",
    "({x}.mT @ {x}).relu()",
    "F.max_pool2d({x}, {n}, {m}, {n} // 2, ceil_mode={n} > 1)",
    "F.avg_pool2d({x}, {n}, {m}, divisor_override=1)",
    "F.conv1d({x}, {y}[:, :, :{n}], stride={m}, padding={n} - 1)",
    "F.conv_transpose1d({x}, {y}.transpose(0, 1)[:, :, :{n}], stride={m})",
)
# What they read is copied first, since PyTorch leaves overlapping operands undefined.
_UPDATES = (
    "{x}.add_({y}.clone())",
    "{x}.mul_({i})",
    "{x}[{lead}{i}:].copy_({y}.clone())",
    "{x}[{lead}::{m}].fill_({i})",
    "{x}.select({a}, {i}).sub_({x}.sum({a}))",
    "{x}.index_add_({a}, places % {x}.shape[{a}], {x}[{lead}places * 0])",
    "{x}.index_fill_({a}, places % {x}.shape[{a}], {i})",
    "{x}.masked_fill_({y} > 0, {i})",
)
_ENDINGS = ("{x}", "{x}", "{x}", "{x}.softmax({a})", "({x} / 8).tanh()", "{x}.mean({a})")
# Tracing may change the strides of what is updated, so `Lowered` holds them to the traced ones instead.
_CLOSE = {"rtol": 1e-5, "atol": 1e-5, "strides": False}
_LARGEST, _MOST_ELEMENTS, _MOST_ATTEMPTS = 500, 4000, 200


@dataclass(frozen=True)
class _Input:
    # Numbers of the program's sizes.
    axes: list[int]
    order: list[int]
    step: int

    def made(self, sizes, generator):
        shape = [sizes[self.axes[axis]] for axis in self.order]
        whole = torch.randint(-3, 4, (*shape[:-1], shape[-1] * self.step), generator=generator).float()
        return whole[..., :: self.step].permute([self.order.index(axis) for axis in range(len(shape))])


class RandomProgram:
    def __init__(self, seed, dynamic=False):
        self._rng = rng = random.Random(seed)
        self._generator, self._dynamic = torch.Generator().manual_seed(seed), dynamic
        self._sizes = rng.sample([4, 6, 7, 8, 9, 12] if dynamic else [1, 2, 3, 4, 4, 5, 6, 8, 16], 3)
        self._inputs = [self._input() for _ in range(rng.randint(1, 3))]
        self._arguments = self._made(self._sizes)
        names = ["places", *(f"t{n}" for n in range(len(self._inputs)))]
        self._scope = {"torch": torch, "F": functional}
        self._scope |= dict(zip(names, copies_of(self._arguments), strict=True))
        self._tensors, lines = names[1:], []
        for _ in range(rng.randint(3, 10)):
            (kind,) = rng.choices((_VIEWS, _MOVES, _ARITHMETIC, _UPDATES), (5, 3, 5, 2))
            lines.append(self._line(kind))
        results = [name for name in self._tensors[len(self._inputs) :] if self._is_result(name, lines)]
        lines.append(self._line(_ENDINGS))
        lines.append(f"return [{', '.join([*results, self._tensors[-1]])}]")
        self.source = f"def program({', '.join(names)}):\n    " + "\n    ".join(lines)
        exec(self.source, self._scope)

    def check(self, scheduled=False):
        """Against eager PyTorch. A dynamic one is also run at other sizes, where its guards allow them."""
        lowered = Lowered(self._scope["program"], self._dynamic, scheduled)
        assert_as_eager(lowered, *self._arguments, **_CLOSE)
        for _ in range(6 * self._dynamic):
            arguments = self._made([n + self._rng.choice([-2, 0, 0, 1, 4, n]) for n in self._sizes])
            if self._runs(arguments) and lowered.admits(*arguments):
                assert_as_eager(lowered, *arguments, **_CLOSE)

    def _runs(self, arguments):
        with contextlib.suppress(RuntimeError, IndexError):
            return self._scope["program"](*copies_of(arguments))

    def _is_result(self, name, lines):
        return len(re.findall(rf"\b{name}\b", " ".join(lines))) == 1 or self._rng.random() < 0.1

    def _input(self):
        rng, rank = self._rng, self._rng.choice([1, 2, 2, 3, 3, 3, 4])
        order = rng.sample(range(rank), rank) if rng.random() < 0.3 else list(range(rank))
        # A graph that returns a view of an input with dynamic gaps stays in PyTorch.
        has_gaps = rng.random() < 0.15 and not self._dynamic
        return _Input(rng.choices(range(3), k=rank), order, 1 + has_gaps)

    def _made(self, sizes):
        places = torch.randint(0, 100, (5,), generator=self._generator)
        return [places, *(own.made(sizes, self._generator) for own in self._inputs)]

    def _line(self, templates):
        """Draws until PyTorch accepts one."""
        rng, name = self._rng, f"t{len(self._tensors)}"
        for attempt in itertools.count():
            template = rng.choice(templates) if attempt < _MOST_ATTEMPTS else "{x}.flatten()[:9] % 3"
            for _ in range(6):
                x = rng.choice(self._tensors[-2:] if rng.random() < 0.7 else self._tensors)
                text = template.format(x=x, **self._fields(self._scope[x].ndim))
                with contextlib.suppress(RuntimeError, IndexError, ValueError, NotImplementedError):
                    result = eval(text, self._scope)
                    is_small = result.numel() <= _MOST_ELEMENTS and (result.abs() <= _LARGEST).all()
                    if templates is _UPDATES:
                        return text
                    if templates is _ENDINGS or (is_small and (result.numel() or rng.random() < 0.1)):
                        self._scope[name] = result
                        self._tensors.append(name)
                        return f"{name} = {text}"

    def _fields(self, rank):
        rng = self._rng
        a, b = rng.randrange(max(rank, 1)), rng.randrange(max(rank, 1))
        return {
            **{name: rng.choice(self._tensors) for name in "yz"},
            **{name: rng.randint(1, 3) for name in "nm"},
            "i": rng.randint(-3, 3),
            "a": a,
            "b": b,
            "lead": ":, " * a,
            "order": rng.sample(range(rank), rank),
            "edge": rng.choice(["reflect", "replicate", "circular"]),
        }
