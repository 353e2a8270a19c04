"""A lock as TOML. Writers of TOML escape every quote of a script, so its few forms are written here."""

import codecs
import hashlib
import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tunery.exchange.files import reading, replacing
from tunery.pins.lock import Library, Lock
from tunery_core.errors import BadInput
from tunery_core.wire import Json, Result

_FORMAT, _VERSION = "tunery_lock", 1
_HEADER = (
    f"# Written by `tunery pin`. To change it, or to resolve a conflict, pin again.\n{_FORMAT} = {_VERSION}\n"
)
# A file that is cut short between two entries is still TOML. A count of them would not survive a merge.
_END = "end"
_MOST_BYTES = 1024**3
# The source is generated from the script, and only an export reads the trace.
_LEFT_OUT = {"source": "", "trace": None}
# TOML has no null, and lets a formatter reorder a table's keys.
_AS_JSON = ("shape", "hint", "target", "pass_config")
_ABSENT = dict.fromkeys(["latency_ms", "estimated_ms", "verified_on"])
_REMEDY = "restore it, or run `tunery pin` again"


def write_lock(path: Path, fields: Json) -> Lock:
    """`fields` are a Lock's. What would be refused when it is read is not written."""
    check_replaceable(path)
    lock = _validated(fields, f"{path} is not written")
    text = _HEADER
    for kind in Lock.model_fields:
        for library in sorted(getattr(lock, kind), key=lambda library: library.name):
            text += _library_text(kind, library)
    with replacing(path.resolve()) as file:
        file.write(f"{text}\n[{_END}]\n".encode())
    return lock


def check_replaceable(path: Path) -> None:
    """A lock that is damaged may be replaced: that is how it is mended."""
    if not os.path.exists(path):
        return
    if not path.is_file() or (path.stat().st_size and not _is_lock(_text_of(path))):
        raise BadInput(f"{path} exists and is no lock file; move it, or name another")


def read_lock(path: Path) -> Lock:
    text = _text_of(path)
    if not _is_lock(text):
        raise BadInput(f"{path} is no lock file; `tunery pin` writes one")
    if marker := re.search(r"^([<=>|])\1{6}( |$)", text, re.MULTILINE):
        line = text.count("\n", 0, marker.start()) + 1
        raise BadInput(
            f"{path} has a merge conflict at line {line}; take one side, or run `tunery pin` again"
        )
    try:
        fields = tomllib.loads(text)
        if (version := fields.pop(_FORMAT, None)) != _VERSION:
            raise BadInput(f"{path} has the format {version!r}, and this Tunery reads {_VERSION}; upgrade it")
        if fields.pop(_END, None) != {}:
            raise BadInput(f"{path} is cut short, or its last line is not [{_END}]; {_REMEDY}")
        for kind in fields.keys() & Lock.model_fields.keys():
            fields[kind] = [_library_fields(table) for table in fields[kind]]
    except KeyError as error:
        raise BadInput(f"{path} is damaged: an entry has no {error.args[0]}; {_REMEDY}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"{path} is damaged: {error}; {_REMEDY}") from None
    return _validated(fields, str(path))


def _text_of(path: Path) -> str:
    with reading(path) as file:
        data = file.read(_MOST_BYTES)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # No line is written with a space at its end.
    lines = data.decode("utf-16" if wide else "utf-8-sig", "replace").splitlines()
    return "\n".join(map(str.rstrip, lines))


def _is_lock(text: str) -> bool:
    """It is the first line but for comments, and the marker of a conflict."""
    return bool(re.match(rf"((#.*|<{{7}}.*)?\n)*{_FORMAT} *=", text))


def _validated(fields: Json, subject: str) -> Lock:
    try:
        return Lock.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = [step for step in first["loc"][-1:] if isinstance(step, str)]
        raise BadInput(": ".join([subject, *place, first["msg"].removeprefix("Value error, ")])) from None
    except BadInput as error:
        raise BadInput(f"{subject}: {error}") from None


def _library_text(kind: str, library: Library) -> str:
    own = library.model_dump(exclude={"results"}, exclude_none=True) | {"pins": len(library.results)}
    text = f"\n[[{kind}]]\n{_lines(own)}"
    for table in map(_table_of, library.results):
        text += f"\n[[{kind}.results]]\n{_lines({'checksum': _checksum(table), **table})}"
    return text


def _library_fields(table: Json) -> Json:
    name, results = table["name"], table.get("results", [])
    if (count := table.pop("pins")) != len(results):
        raise ValueError(f"{name} had {count} pins, and has {len(results)}")
    for result in results:
        if result.pop("checksum") != _checksum(result):
            raise ValueError(f"the pin of {name} at result {result.get('id')} has been changed")
    decoded = ({field: json.loads(result[field]) for field in _AS_JSON} for result in results)
    return table | {
        "results": [_ABSENT | one | own | _LEFT_OUT for one, own in zip(results, decoded, strict=True)]
    }


def _table_of(result: Result) -> Json:
    table = result.model_dump(mode="json", exclude=set(_LEFT_OUT))
    table |= {field: json.dumps(table[field]) for field in _AS_JSON}
    present = ((field, value) for field, value in table.items() if value not in (None, {}))
    return dict(sorted(present, key=lambda item: item[0] in ("script", "definition", "packing")))


def _checksum(table: Json) -> str:
    return hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()


def _lines(table: Json) -> str:
    pairs: list[tuple[str, Any]] = []
    for key, value in table.items():
        is_table = isinstance(value, dict)
        pairs += (
            [(f"{key}.{_value(inner)}", value[inner]) for inner in sorted(value)]
            if is_table
            else [(key, value)]
        )
    return "".join(f"{key} = {_value(value)}\n" for key, value in pairs)


def _value(value: Any) -> str:
    """Text is written as it is, unless an editor might change it. JSON's other values are TOML's too."""
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    if "\n" in value and value.replace("\n", "").isprintable() and not re.search(r"'''|'\Z| \n", value):
        return f"'''\n{value}'''"
    if '"' in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    escaped = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in value)
    return f'"{"".join(escaped)}"'
