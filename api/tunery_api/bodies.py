"""Requests from bodies and queries, read no further than their limits."""

import asyncio
import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import anyio
from fastapi import Request
from starlette.requests import ClientDisconnect

from tunery_api.forms import Part, read_form, read_parts
from tunery_core import limits
from tunery_core.errors import BadInput, TooBusy, TooLarge
from tunery_core.script.functions import functions_of
from tunery_core.script.source import decode
from tunery_core.shapes import parse_one_shape
from tunery_core.wire import BatchRequest, Input, JobRequest, Json

Model = TypeVar("Model", bound=Input)
Reply = TypeVar("Reply")

_THREADS = 4
_NO_FORM = "send the script as the whole body, not as a form: curl --data-binary @file.py"


class Intake:
    """Requests that need the parser wait their turn here, and take neither every thread nor all memory."""

    def __init__(self) -> None:
        self._threads = anyio.CapacityLimiter(_THREADS)
        self._held: Counter[str] = Counter()
        self._uploading: set[str] = set()

    async def handle(self, request: Request, model: type[Model], answer: Callable[[Model], Reply]) -> Reply:
        """A JSON body is the request. Any other is the script, and the options are in the query."""
        if is_form(request):
            raise BadInput(_NO_FORM)
        is_json = _media_type(request) == "application/json" or "script" not in model.model_fields
        limit, what = (limits.REQUEST_BYTES, "request") if is_json else (limits.SCRIPT_BYTES, "script")
        body = bytearray()

        def work() -> Reply:
            fields = _json(bytes(body), "the body") if is_json else {"script": _script(bytes(body))}
            if not isinstance(fields, dict):
                raise BadInput("the body must be a JSON object")
            return answer(model.checked(_with_query(request, fields)))

        user = request.scope["caller"].name
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._held[user] += len(chunk)
                    if len(body) > limit:
                        raise TooLarge(f"the {what} is larger than the limit of {limit // 1024} KiB")
                    # A user may take as much as is left for the others.
                    if self._held.total() + self._held[user] > limits.BODY_BYTES_AT_ONCE:
                        raise TooBusy("the server is reading too many large requests at once")
            return await anyio.to_thread.run_sync(work, limiter=self._threads)
        except (ClientDisconnect, TimeoutError):
            raise BadInput(f"the {what} did not arrive whole within {limits.BODY_SECONDS} s") from None
        finally:
            self._held[user] -= len(body)

    async def handle_upload(self, request: Request, answer: Callable[..., Reply]) -> Reply:
        """A job as a form, with its caller's own inputs."""
        with self._uploading_for(request):
            texts, files = await read_form(request, limits.INPUT_BYTES + limits.REQUEST_BYTES, most_files=3)
            if "inputs" not in files:
                raise BadInput(
                    f"{_NO_FORM}. Only a job with inputs is one: -F script=@file.py -F inputs=@a.npz"
                )
            parts = {name: text.encode() for name, text in texts.items()}
            parts |= {name: file.content for name, file in files.items()}
            if strange := parts.keys() - {"script", "inputs", "options"}:
                raise BadInput(
                    f"the form has a part {min(strange)[:80]}; it takes script, inputs and options"
                )

            def work() -> Reply:
                script = {"script": _script(parts["script"])} if "script" in parts else {}
                return answer(
                    JobRequest.checked(_with_query(request, _options(parts.get("options")) | script)),
                    inputs=parts["inputs"],
                )

            return await anyio.to_thread.run_sync(work, limiter=self._threads)

    async def handle_batch(self, request: Request, answer: Callable[[BatchRequest], Reply]) -> Reply:
        """As JSON, or as a form with a part for each file."""
        if not is_form(request):
            return await self.handle(request, BatchRequest, answer)
        with self._uploading_for(request):
            parts = await read_parts(request, limits.REQUEST_BYTES, limits.LOOKUP_SCRIPTS + 1)

        def work() -> Reply:
            options, scripts = None, []
            for part in parts:
                if part.name == "options":
                    options = part.content
                elif part.name == "scripts":
                    scripts += _functions_in(part)
                else:
                    raise BadInput(f"the form has a part {part.name[:80]}; it takes scripts and options")
            return answer(
                BatchRequest.checked(_with_query(request, _options(options) | {"scripts": scripts}))
            )

        return await anyio.to_thread.run_sync(work, limiter=self._threads)

    @contextlib.contextmanager
    def _uploading_for(self, request: Request) -> Iterator[None]:
        user = request.scope["caller"].name
        if user in self._uploading or len(self._uploading) >= limits.UPLOADS_AT_ONCE:
            raise TooBusy("the server is reading too many forms at once")
        self._uploading.add(user)
        try:
            yield
        finally:
            self._uploading.remove(user)


def is_form(request: Request) -> bool:
    return _media_type(request) == "multipart/form-data"


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def query_options(request: Request) -> Json:
    query = request.query_params
    options: Json = {}
    for name, value in query.multi_items():
        if name in options:
            raise BadInput(f"{name[:80]} is given more than once, and takes one value")
        if name not in ("shape", "hints"):
            options[name] = value
    if shapes := list(filter(None, query.getlist("shape"))):
        options["shape"] = parse_one_shape(shapes)
    if hints := [_json(text, "hints") for text in query.getlist("hints")]:
        options["hints"] = [
            hint for given in hints for hint in (given if isinstance(given, list) else [given])
        ]
    return options


def _with_query(request: Request, fields: Json) -> Json:
    """`brief` is about the reply."""
    options = {name: value for name, value in query_options(request).items() if name != "brief"}
    if twice := options.keys() & fields.keys():
        raise BadInput(f"{min(twice)} is given both in the query and in the body")
    return options | fields


def _options(part: bytes | None) -> Json:
    options = _json(part or b"{}", "options")
    if not isinstance(options, dict):
        raise BadInput("options must be a JSON object")
    return options


def _functions_in(part: Part) -> list[str]:
    try:
        return [function.script for function in functions_of(_script(part.content))]
    except BadInput as error:
        raise BadInput(f"{(part.filename or 'scripts')[:200]}: {error.cause}", error.line) from None


def _script(body: bytes) -> str:
    """No script fits on one line, and two slips with curl send just one."""
    script = decode(body)
    if "\n" not in script and not script.lstrip().startswith("{"):
        if "prim_func" in script:
            raise BadInput("the script has lost its line ends, as with curl -d; use --data-binary @file.py")
        if script.endswith((".py", ".md")):
            raise BadInput("the body is a file's name; to send the file, use curl --data-binary @file.py")
    return script


def _json(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{what} is not valid JSON: {error}") from None
