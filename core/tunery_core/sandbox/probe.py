"""Finds out whether this machine confines a child wholly. Run as a child, it only says so."""

import contextlib

from tunery_core.sandbox.child import serve
from tunery_core.sandbox.confinement import PROTECTIONS, what_is_missing
from tunery_core.sandbox.parent import Sandbox

_MEMORY_BYTES = 1 << 30


def why_unconfined() -> str | None:
    """None if other people's code may run here."""
    with contextlib.closing(Sandbox(__name__, _MEMORY_BYTES)) as sandbox:
        if not sandbox.confines:
            return None
        sandbox.wait_until_warm()
    if (held := sandbox.confinement or ()) == PROTECTIONS:
        return None
    return f"won't run other people's code here: {what_is_missing(held)}. TUNERY_UNCONFINED=1 lets it"


if __name__ == "__main__":
    serve({})
