"""A worker whose child has a planted rule, and a database of its own."""

import contextlib

from tests.support.samples import workload
from tests.support.servers import wait_until
from tunery_core.queue import LocalDelivery
from tunery_core.versions import tvm_version
from tunery_db import jobs, results
from tunery_db.database import Database
from tunery_db.records import Order
from tunery_db.trials import job_trials
from tunery_rules import RULES_VERSION
from tunery_worker.examiner import TimeLimits
from tunery_worker.worker import Worker


@contextlib.contextmanager
def tuner(planted, folder, own, card=None, **shape):
    """Yields a function from a device and hints to the ended job, its trials, and the best for such a job."""
    db = Database(f"sqlite:///{folder / 'tunery.db'}")
    worker = Worker(db, LocalDelivery(), own, planted.__name__, TimeLimits(run=5, per_reference=1), card)

    def tune(device, *hints, pack=False):
        asked = workload(planted.SCRIPT, **shape), tuple(shape.values()), device, tvm_version(), RULES_VERSION
        order = Order(*asked, trials=len(hints) or 2, hints=list(hints) or None, pack=pack)
        job = jobs.submit(db, order).id
        with worker.running(only_job=job):
            wait_until(lambda: jobs.get(db, job).ended, 200)
        return jobs.get(db, job), job_trials(db, job), results.best(db, order.slot, list(shape))

    with contextlib.closing(worker):
        yield tune
