"""Replaces each `asm` statement by C++ that does the same."""

import re

from tunery_emulator.errors import Unsupported
from tunery_emulator.instructions import emulate_instruction
from tunery_emulator.operands import Value
from tunery_emulator.tokens import Tokens

# How the compiler's error for a refused statement starts.
REFUSAL = "declared with attribute error: "
_KEYWORDS = {"asm", "__asm", "__asm__"}
_REGISTERS = {"pred": "bool"} | {f"{kind}{bits}": f"emu::u{bits}" for kind in "bu" for bits in (32, 64)}
_CONSTRAINTS = {"r": "emu::u32", "f": "emu::u32", "l": "emu::u64", "n": "emu::u64"}
_STATEMENT = re.compile(r"(?:@(!?)([%\w]+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^, ][^,]*")


def replace_assembly(tokens: Tokens, arch: int) -> None:
    for at, word in enumerate(tokens.words):
        if word not in _KEYWORDS:
            continue
        opening = at + 1 if tokens.words[at + 1] == "(" else at + 2
        try:
            code = _Statement(tokens, opening).code(arch)
        except Unsupported as refusal:
            # g++ objects only to calls that it emits, and TVM's preamble has PTX that a kernel may never use.
            reason = re.sub(r'["\\]', "", str(refusal))
            code = f'void emu_refused_{at}() __attribute__((error("{reason}"))); emu_refused_{at}();'
        tokens.replace(range(at, tokens.after(opening)), f"({{ {code} }})")


class _Statement:
    def __init__(self, tokens: Tokens, opening: int) -> None:
        if tokens.words[opening] != "(":
            raise Unsupported("this form of asm is not emulated")
        text, outputs, inputs, *_ = [*_sections(tokens, opening), range(0), range(0)]
        literals = "".join(word[1:-1] for word in tokens.words[text.start : text.stop])
        self._text = " ".join(re.sub(r"\\[nt]", " ", literals).split())
        self._before: list[str] = []
        self._after: list[str] = []
        self._values: dict[str, Value] = {}
        # An empty statement only holds the compiler back, and touches nothing.
        for section in (outputs, inputs) if self._text else ():
            for operand in tokens.split(section.start, section.stop):
                self._bind(tokens.words[operand.start].strip('"'), tokens.text(operand[1:]))

    def code(self, arch: int) -> str:
        text = self._text
        if text.startswith("{") and text.endswith("}"):
            text = text[1:-1]
        steps = [self._step(line.strip(), arch) for line in text.split(";") if line.strip()]
        return " ".join([*self._before, *steps, *self._after])

    def _bind(self, constraint: str, expression: str) -> None:
        letter, number = constraint.lstrip("=+"), len(self._values)
        if letter not in _CONSTRAINTS:
            raise Unsupported(f"the asm constraint {constraint} is not emulated")
        name, kind = f"emu_operand_{number}", _CONSTRAINTS[letter]
        if "wgmma.mma_async" in self._text and (constraint in ("+f", "+r") or self._is_fragment(number)):
            # It goes on using these registers after the statement.
            self._values[f"%{number}"] = Value(f"&{expression}", "float*" if letter == "f" else f"{kind}*")
            return
        bits = f"__builtin_bit_cast({kind}, +float{expression})" if letter == "f" else f"({kind}){expression}"
        qualifier = "constexpr " if letter == "n" else ""
        self._before.append(f"{qualifier}{kind} {name} = {'0' if constraint[0] == '=' else bits};")
        if letter != constraint:
            value = f"__builtin_bit_cast(float, {name})" if letter == "f" else name
            self._after.append(f"{expression} = {value};")
        self._values[f"%{number}"] = Value(name, kind)

    def _is_fragment(self, number: int) -> bool:
        """Is the operand in a wgmma's second vector, which holds a?"""
        fragment = re.search(r"\} ?, ?\{([^}]*)\}", self._text)
        return fragment is not None and f"%{number}" in re.findall(r"%\d+", fragment[1])

    def _step(self, line: str, arch: int) -> str:
        if declared := re.fullmatch(r"\.reg \.(\w+) ([%\w]+)", line):
            if declared[1] not in _REGISTERS:
                raise Unsupported(f"PTX registers of type {declared[1]} are not emulated")
            register = Value(f"emu_register_{len(self._values)}", _REGISTERS[declared[1]])
            self._values[declared[2]] = register
            return f"{register.kind} {register.code} = 0;"
        if not (parts := _STATEMENT.fullmatch(line)):
            raise Unsupported(f"the PTX statement {line[:80]} is not emulated")
        negation, guard, opcode, operands = parts.groups()
        # Lazily, so that an unknown instruction is named before any operand of its own kind.
        values = (self._operand(text.strip()) for text in _OPERAND.findall(operands))
        code = emulate_instruction(opcode, values, arch)
        return f"if ({negation}{self._value(guard).code}) {{ {code} }}" if guard else f"{{ {code} }}"

    def _operand(self, text: str) -> list[Value]:
        if text.startswith("{"):
            return [self._value(part.strip()) for part in text[1:-1].split(",")]
        if box := re.fullmatch(r"\[ ?([%\w]+) ?, ?(\{.*\}) ?\]", text):
            return [self._value(box[1]), *self._operand(box[2])]
        if address := re.fullmatch(r"\[ ?([%\w]+) ?(?:\+ ?(-?\w+) ?)?\]", text):
            base, offset = self._value(address[1]), self._value(address[2] or "0")
            return [Value(f"{base.kind}({base.code} + {offset.code})", base.kind)]
        return [self._value(text)]

    def _value(self, text: str) -> Value:
        if re.fullmatch(r"-?(\d+|0x[0-9a-fA-F]+)", text):
            return Value(text, "int")
        if text == "_":
            return Value(text, "sink")
        if text not in self._values:
            raise Unsupported(f"the PTX operand {text[:40]} is not emulated")
        return self._values[text]


def _sections(tokens: Tokens, opening: int) -> list[range]:
    """The text, the outputs, the inputs and the clobbers, as far as they are given."""
    sections, start, at = [], opening + 1, opening + 1
    while at < tokens.closing[opening]:
        if tokens.words[at] in (":", "::"):
            sections += [range(start, at), range(0)][: len(tokens.words[at])]
            start = at + 1
        at = tokens.after(at)
    return [*sections, range(start, at)]
