"""Builds a result's files for download, in the worker's child."""

import logging

from tunery_core.errors import Error
from tunery_core.sandbox.parent import Interrupted, Sandbox
from tunery_db import libraries
from tunery_db.database import Database
from tunery_worker import calls
from tunery_worker.locks import DeviceLock

log = logging.getLogger(__name__)


def build_library(
    db: Database, sandbox: Sandbox, lock: DeviceLock, wanted: libraries.Wanted, seconds: float
) -> None:
    log.info("building the library of result %s", wanted.result.id)
    question = calls.Library(
        result=wanted.result, name=wanted.naming.name, parameters=wanted.naming.parameters
    )
    try:
        with lock.shared():
            built = sandbox.call(calls.LIBRARY, question, seconds)
    except Interrupted:
        libraries.finish(db, wanted)
    except Error as error:
        libraries.finish(db, wanted, error=str(error).replace("\0", "") or "it failed")
    else:
        libraries.finish(db, wanted, built.zip)
