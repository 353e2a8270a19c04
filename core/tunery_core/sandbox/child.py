"""The child's side of a sandbox."""

import gc
import json
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel

from tunery_core.errors import BadInput, summarize
from tunery_core.sandbox.calls import Call
from tunery_core.sandbox.wear import Wear

Handlers = Mapping[Call[Any, Any], Callable[[Any], BaseModel]]


def serve(handlers: Handlers, fatal: tuple[type[Exception], ...] = (), wear: Wear | None = None) -> None:
    """The parent replaces this process after an error that is `fatal`, or once it is worn out."""
    channel, *protections = sys.argv[1:]
    # TVM's handler prints a backtrace from a process whose memory may be corrupt, and can hang.
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    # TVM's parser spends several frames on each level of an expression.
    sys.setrecursionlimit(10_000)
    gc.freeze()
    gc.enable()

    calls = {call.name.encode(): call for call in handlers}
    with socket.socket(fileno=int(channel)) as parent, parent.makefile("rb") as requests:
        parent.sendall(" ".join(["ready", *protections]).encode() + b"\n")
        for request in requests:
            name, _, body = request.partition(b" ")
            call = calls[name]
            try:
                answer = handlers[call](call.question.model_validate_json(body))
                reply = ("last " if wear and wear.worn_out else "answer ") + answer.model_dump_json()
            except BadInput as error:
                reply = "refused " + json.dumps([error.cause, error.line])
            except Exception as error:
                reply = ("spent " if isinstance(error, fatal) else "failed ") + json.dumps(summarize(error))
            parent.sendall(reply.encode() + b"\n")
