"""The templates, and what they may call. All that they print is escaped."""

import hashlib
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol
from urllib.parse import quote, urlencode

import jinja2

from tunery_api.dashboard import formats
from tunery_api.dashboard.trials import beside, changes, flattened, tables
from tunery_core.devices import EMULATED
from tunery_core.versions import tvm_version
from tunery_core.wire import percentage
from tunery_db.records import digest

STATIC = Path(__file__).with_name("static")


class Placed(Protocol):
    @property
    def workload(self) -> str: ...
    @property
    def sizes(self) -> str | tuple[int, ...]: ...
    @property
    def device(self) -> str: ...
    @property
    def tvm_version(self) -> str: ...
    @property
    def pack(self) -> bool: ...


def workload_url(item: Placed, **more: object) -> str:
    """The workload's page, at the shape and device of a slot, a job or a summary."""
    query = {
        "device": item.device,
        "sizes": item.sizes if isinstance(item.sizes, str) else ",".join(map(str, item.sizes)),
        "tvm": item.tvm_version != tvm_version() and item.tvm_version,
        "pack": item.pack and "true",
        **more,
    }
    return f"/workloads/{quote(item.workload)}?{urlencode({k: v for k, v in query.items() if v})}"


def _edition() -> str:
    """Changes with any static file, so that no browser keeps an old one."""
    files = sorted(path for path in STATIC.rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(STATIC.with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.filters |= {
    shown.__name__: shown
    for shown in (
        *(formats.ago, formats.amount, formats.dimensions, formats.duration, formats.figure),
        *(formats.plain, formats.ratio, formats.span, beside, changes, flattened, tables),
    )
}
templates.filters["utc"] = lambda seconds: f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
templates.filters["percentage"] = percentage
templates.filters["digest"] = digest
templates.tests["emulated"] = lambda device: device.endswith(EMULATED)
templates.globals |= {
    "workload_url": workload_url,
    "tvm_version": tvm_version,
    "now": time.time,
    "edition": _edition(),
}
