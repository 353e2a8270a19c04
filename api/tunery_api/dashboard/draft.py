"""What stands in the form. No text is ever dropped from it, and only the one in the box is tuned."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tunery_api.forms import Part
from tunery_core import limits
from tunery_core.errors import BadInput
from tunery_core.requests import asking_for, job_requests, shapes_for
from tunery_core.script.functions import check_file_size, functions_of
from tunery_core.script.source import text_of
from tunery_core.shapes import parse_shape
from tunery_core.wire import JobRequest

OPTIONS = ("device", "trials", "seconds", "shape", "retune", "pack", "project")


class IsModel(BadInput):
    def __init__(self, filename: str) -> None:
        super().__init__("an ONNX model is tuned by this command, which also compares it with ONNX Runtime")
        self.argument = shlex.quote(f"./{filename}" if filename.startswith("-") else filename)


@dataclass(frozen=True)
class Draft:
    script: str = ""
    # What the box held before a file, the example or an earlier text took its place.
    aside: tuple[str, ...] = ()
    options: Mapping[str, str] = field(default_factory=dict)
    # Why the file that was uploaded is not in the box.
    unread: BadInput | None = None

    @classmethod
    def of(cls, form: Mapping[str, str], file: Part | None) -> "Draft":
        aside = tuple(text for name, text in form.items() if name.startswith("aside-"))
        typed = cls(form.get("script", ""), aside, {name: form.get(name, "") for name in OPTIONS})
        try:
            return typed.holding(_text_in(file)) if file else typed
        except BadInput as error:
            return replace(typed.holding(""), unread=error)

    def holding(self, script: str) -> "Draft":
        others = dict.fromkeys(text for text in (self.script, *self.aside) if text.strip() and text != script)
        return replace(self, script=script, aside=tuple(others))

    def requests(self) -> list[JobRequest]:
        """One for each function at each of its sizes."""
        if self.unread:
            raise self.unread
        if not self.script.strip():
            raise BadInput("the box is empty; paste a script, or choose a file")
        given = {name: text.strip() for name, text in self.options.items() if text.strip()}
        device, shape = given.pop("device", "auto"), parse_shape(filter(None, [given.pop("shape", "")]))
        functions, found = functions_of(self.script), list[JobRequest]()
        for function, sizes in zip(functions, shapes_for(functions, shape), strict=True):
            found += job_requests(function.script, sizes, **given, **asking_for(device))
            if len(found) > limits.LOOKUP_SCRIPTS:
                raise BadInput(f"its functions and sizes make more than {limits.LOOKUP_SCRIPTS} jobs")
        return found


def _text_in(file: Part) -> str:
    name = str(file.filename)[:200]
    if name.lower().endswith(".onnx"):
        raise IsModel(name)
    try:
        check_file_size(len(file.content))
        return text_of(file.content)
    except BadInput as error:
        raise BadInput(f"{name}: {error.cause}") from None
