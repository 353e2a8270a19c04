"""Reads a posted form, no further than its limit."""

import asyncio
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from tunery_core import limits
from tunery_core.errors import BadInput, TooLarge

_FIELDS = 100


class Part(NamedTuple):
    name: str
    # None for a text.
    filename: str | None
    content: bytes


async def read_form(
    request: Request, limit: int, most_files: int = 1
) -> tuple[dict[str, str], dict[str, Part]]:
    """Its texts, and its files. A file input that was left alone is not among them."""
    parts = await read_parts(request, limit, most_files)
    # A browser sends every line break as CRLF.
    texts = {
        part.name: part.content.decode().replace("\r\n", "\n") for part in parts if part.filename is None
    }
    return texts, {part.name: part for part in parts if part.filename}


async def read_parts(request: Request, limit: int, most_files: int) -> list[Part]:
    size = 0

    async def receive() -> Message:
        nonlocal size
        message = await request.receive()
        size += len(message.get("body", b""))
        if size > limit:
            raise TooLarge(f"the form is larger than the limit of {limit // 1024} KiB")
        return message

    parts = []
    try:
        async with (
            asyncio.timeout(limits.BODY_SECONDS),
            Request(request.scope, receive).form(
                max_files=most_files, max_fields=max(_FIELDS, most_files), max_part_size=limit
            ) as form,
        ):
            for name, value in form.multi_items():
                if isinstance(value, str):
                    parts.append(Part(name, None, value.encode(errors="replace")))
                else:
                    parts.append(Part(name, value.filename or "", await value.read()))
    except (ClientDisconnect, TimeoutError):
        raise BadInput(f"the form did not arrive whole within {limits.BODY_SECONDS} s") from None
    except (HTTPException, ValueError) as error:
        raise BadInput(f"the form can't be read: {error}") from None
    return parts
