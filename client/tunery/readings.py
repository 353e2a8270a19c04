"""Remembers on disk what TVM made of each script, so that a later command needs no TVM to find its key."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from tunery_api.calls import Reading
from tunery_api.reader import Reader
from tunery_core.private import shut_others_out
from tunery_core.script.keys import KEY_VERSION
from tunery_core.script.source import prepare
from tunery_core.versions import tvm_version
from tunery_rules import RULES_VERSION


class RememberingReader(Reader):
    """The folder is a cache: a file that is lost, torn or can't be written only costs a reading."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        shut_others_out(folder)

    def read(self, script: str, shape: Mapping[str, int] | None, spare_names: bool = False) -> Reading:
        file = self._file(prepare(script).text, shape or {})
        with contextlib.suppress(OSError, ValidationError):
            known = Reading.model_validate_json(file.read_bytes())
            if spare_names or len(known.sizes) == len(shape or {}):
                return known
        reading = super().read(script, shape, spare_names)
        with contextlib.suppress(OSError):
            # Only in a home that is there: to read a script makes none.
            self._folder.mkdir(0o700, exist_ok=True)
            file.write_text(reading.model_dump_json(), "utf-8")
        return reading

    def remembers(self, script: str, shape: Mapping[str, int] | None) -> bool:
        return os.path.exists(self._file(prepare(script).text, shape or {}))

    def forget(self, key: str) -> None:
        """A reading holds its workload's script."""
        for file in self._folder.glob("*.json"):
            with contextlib.suppress(OSError):
                if key.encode() in file.read_bytes():
                    file.unlink()

    def _file(self, text: str, shape: Mapping[str, int]) -> Path:
        asked = json.dumps([KEY_VERSION, RULES_VERSION, tvm_version(), text, sorted(shape.items())])
        return self._folder / f"{hashlib.sha256(asked.encode()).hexdigest()}.json"
