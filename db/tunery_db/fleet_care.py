"""What an admin does to the fleet: choose a default device, retire one, and drain a worker."""

import sqlalchemy as sa

from tunery_core.errors import BadInput, NotFound
from tunery_core.upkeep import DeviceRequest, ListedDevice
from tunery_db import audit
from tunery_db.database import Database
from tunery_db.fleet import listed_device
from tunery_db.jobs import fail_on_retired
from tunery_db.tables import devices, workers


def set_device(db: Database, name: str, request: DeviceRequest, by: str) -> ListedDevice:
    """Retiring a device fails its jobs in flight, and keeps its results."""
    with db.write() as connection:
        rows = connection.execute(sa.select(devices).order_by(devices.c.name).with_for_update(key_share=True))
        known = {row.name: listed_device(row) for row in rows}
        if name not in known:
            raise NotFound(f"there is no device {name[:200]}; the devices are {', '.join(known) or 'none'}")
        device = known[name].model_copy(update=request.model_dump(exclude_none=True))
        if request.default and (device.retired or device.emulated):
            raise BadInput(f"{name} is {'retired' if device.retired else 'emulated'}, and can't be a default")
        device = device.model_copy(update={"default": device.default and not device.retired})
        if device.default:
            alike = [other.name for other in known.values() if other.kind == device.kind]
            connection.execute(devices.update().where(devices.c.name.in_(alike)).values(is_default=False))
        state = {"is_default": device.default, "retired": device.retired}
        connection.execute(devices.update().where(devices.c.name == name).values(state))
        said = (
            "retired" if device.retired else f"the default for {device.kind}" if device.default else "in use"
        )
        audit.record(connection, by, "device", f"{name} is {said}")
    if device.retired:
        fail_on_retired(db, name)
    return device


def drain(db: Database, worker: str, by: str) -> None:
    with db.write() as connection:
        if not connection.execute(
            workers.update().where(workers.c.id == worker).values(draining=True)
        ).rowcount:
            raise NotFound(f"there is no worker {worker[:200]}; `tunery workers` lists them")
        audit.record(connection, by, "drain", f"worker {worker}")
