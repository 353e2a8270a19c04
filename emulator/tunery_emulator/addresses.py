"""Cuts each kernel down to what decides where it writes: a backward slice from its stores to global memory.

The addresses and conditions stay as the source spells them, so they overflow or round as the kernel's do.
Variables go by name, which can only keep too much. A store that this misses shows when a block really runs.

It slices the CUDA and not the TIR, so that it covers lowering and code generation too, and any rule or trace.
"""

from dataclasses import dataclass, field

from tunery_emulator.statements import Statement, statement_at
from tunery_emulator.tokens import Tokens

_ASSIGNMENTS = {"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="}
_ATTRIBUTES = {"alignas", "__attribute__"}
_JUMPS = {"return", "break", "continue"}
_ASSEMBLY = {"asm", "__asm", "__asm__"}
_BARRIERS = {"__syncthreads", "__syncwarp"}
# All that the kernel's pointer parameters point into.
_GLOBAL = "global memory"


@dataclass
class _Effects:
    declares: list[str] = field(default_factory=list)
    changes: set[str] = field(default_factory=set)
    # The left side of a store to global memory.
    target: range | None = None


def without_arithmetic(preprocessed: str) -> str:
    tokens = Tokens(preprocessed)
    for head, body in tokens.functions():
        if "__global__" in tokens.words[head.start : head.stop]:
            _Slice(tokens, head, statement_at(tokens, body.start - 1)).cut()
    return str(tokens)


class _Slice:
    def __init__(self, tokens: Tokens, head: range, body: Statement) -> None:
        self._tokens, self._words, self._body = tokens, tokens.words, body
        # For each variable, the one whose memory it names: itself, unless it is a pointer.
        self._memory: dict[str, str] = {}
        self._arrays: set[str] = set()
        self._shared: set[str] = set()
        self._kept: set[Statement] = set()
        self._used: set[str] = set()
        opening = next(at for at in head if tokens.closing.get(at) == head.stop - 1)
        for part in tokens.split(opening + 1, head.stop - 1):
            name = self._words[part.stop - 1]
            self._memory[name] = _GLOBAL if "*" in self._spelled(part) else name
        self._effects = {statement: self._effects_of(statement) for statement in body.walk()}

    def cut(self) -> None:
        count = -1
        while len(self._kept) > count:
            count = len(self._kept)
            self._keep(self._body)
        for statement in self._body.inner or ():
            self._rewrite(statement)

    def _keep(self, statement: Statement) -> bool:
        effects, first = self._effects[statement], self._words[statement.span.start]
        needed = {self._memory[name] for name in self._used if name in self._memory} - {_GLOBAL}
        keeps = [self._keep(inner) for inner in statement.inner or ()]
        keeps += [effects.target is not None, first in _JUMPS, bool(effects.changes & needed)]
        keeps += [bool(self._used.intersection(effects.declares)) and statement.inner is None]
        keeps += [first in _BARRIERS and bool(self._shared & needed), first in ("using", "typedef")]
        if any(keeps) and statement not in self._kept:
            self._kept.add(statement)
            own = statement.span if statement.inner is None else statement.header
            self._used.update(self._spelled(effects.target or own))
        return any(keeps)

    def _rewrite(self, statement: Statement) -> None:
        if statement not in self._kept:
            self._tokens.replace(statement.span, ";")
        elif target := self._effects[statement].target:
            place = self._tokens.text(target)
            self._tokens.replace(statement.span, f"emu::claim(&({place}), sizeof({place}));")
        else:
            if self._words[statement.span.start] == "for" and self._repeats_itself(statement):
                self._tokens.edited[statement.span.stop - 1] = "break; }"
            for inner in statement.inner or ():
                self._rewrite(inner)

    def _repeats_itself(self, loop: Statement) -> bool:
        """Does the first iteration claim all that the others do, as in a sum that is kept in its output?"""
        (body,) = loop.inner or ()
        if self._words[body.span.start] != "{":
            return False
        always = {self._place(statement) for statement in body.inner or ()} - {()}
        moving = {*self._effects[loop].declares, *self._effects[loop].changes}
        leaves = (s for s in body.walk() if s.inner is None and s in self._kept)
        return all(self._place(s) in always and moving.isdisjoint(self._place(s)) for s in leaves)

    def _place(self, statement: Statement) -> tuple[str, ...]:
        return tuple(self._spelled(self._effects[statement].target or range(0)))

    def _effects_of(self, statement: Statement) -> _Effects:
        if statement.inner is not None:
            is_for = self._words[statement.span.start] == "for"
            declares = self._declare(statement.header) if is_for else []
            return _Effects(declares, self._changed(statement.header) - set(declares))
        if declares := self._declare(statement.span):
            return _Effects(
                declares, self._changed(statement.span) - {self._memory[name] for name in declares}
            )
        sign = next((at for at in self._outermost(statement.span) if self._words[at] in _ASSIGNMENTS), None)
        left = range(statement.span.start, sign or 0)
        return _Effects([], self._changed(statement.span), left if self._root(left) == _GLOBAL else None)

    def _declare(self, span: range) -> list[str]:
        """Records the variables that it declares, if it is a declaration."""
        words, at = self._words, span.start
        while words[at] in _ATTRIBUTES:
            at = self._tokens.after(at + 1)
        if not words[at].isidentifier() or words[at] in {*self._memory, *_JUMPS, *_ASSEMBLY}:
            return []
        while words[at] not in ("=", "[", ";", ",", "(", ""):
            if words[at] in _ATTRIBUTES:
                at = self._tokens.closing[at + 1]
            at = words.index(">", at) + 1 if words[at] == "<" else at + 1
        if words[at] == "(":
            return []
        head, names = self._spelled(range(span.start, at)), []
        stop = next((end for end in self._outermost(span) if words[end] == ";"), span.stop)
        for part in self._tokens.split(at - 1, stop):
            names.append(name := next(word for word in self._spelled(part) if word.isidentifier()))
            points = bool({"*", "&"} & {*head, words[part.start]})
            self._memory[name] = (points and self._root(part[1:])) or name
            self._arrays |= {name} if points or words[part.start + 1] == "[" else set()
            self._shared |= {name} if "__shared__" in head else set()
        return names

    def _changed(self, span: range) -> set[str]:
        """The memory that it assigns to, or hands to a call or an instruction that may write there."""
        words, roots, start = self._words, [], span.start
        for at in self._outermost(span):
            if words[at] in _ASSIGNMENTS:
                roots.append(self._root(range(start, at)))
            start = at + 1 if words[at] in (";", ",", *_ASSIGNMENTS) else start
        is_call = not roots
        for at in span:
            if (words[at] == "&" and words[at - 1] in ("(", ",", "=")) or words[at].startswith(('"=', '"+')):
                roots.append(self._root(range(at, span.stop)))
            elif words[at] in ("++", "--"):
                roots += [self._memory.get(words[at - 1]), self._memory.get(words[at + 1])]
            elif is_call and words[at] in self._arrays and words[at + 1] != "[":
                roots.append(self._memory[words[at]])
        return {root for root in roots if root}

    def _root(self, span: range) -> str | None:
        """The memory of the first variable, which in an lvalue is the one that is written."""
        return next((self._memory[self._words[at]] for at in span if self._words[at] in self._memory), None)

    def _outermost(self, span: range) -> list[int]:
        found, at = [], span.start
        while at < span.stop:
            found.append(at)
            at = self._tokens.after(at)
        return found

    def _spelled(self, span: range) -> list[str]:
        return self._words[span.start : span.stop]
