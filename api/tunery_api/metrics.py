"""Prometheus metrics. They come from the database, so every replica tells the same."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tunery_db.census import take_census
from tunery_db.database import Database
from tunery_db.records import Projects


class Metrics(Collector):
    def __init__(self, db: Database, projects: Projects) -> None:
        self._db, self._projects = db, projects

    def collect(self) -> Iterator[Metric]:
        census = take_census(self._db, self._projects)

        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"tunery_{name}", meaning, labels=["device", *labels])

        depth = gauge("queue_depth", "Tasks that wait for a worker.")
        oldest = gauge("queue_oldest_seconds", "How long the oldest of them has waited.")
        idle = {device: (device, 0, 0.0) for device, _ in census.live_workers}
        for device, count, seconds in (idle | {row[0]: row for row in census.waiting}).values():
            depth.add_metric([device], count)
            oldest.add_metric([device], seconds)
        jobs, workers = gauge("jobs", "Jobs in flight.", "status"), gauge("workers", "Live workers.")
        for device, status, count in census.jobs:
            jobs.add_metric([device, status], count)
        for device, count in census.live_workers:
            workers.add_metric([device], count)
        trials = CounterMetricFamily("tunery_trials", "Trials, as first stored.", labels=["device", "status"])
        for device, status, count in census.trials:
            trials.add_metric([device, status], count)
        waits = gauge("job_wait_seconds", "From queued to running, over the latest jobs.", "statistic")
        by_device = defaultdict(list)
        for device, seconds in census.waits:
            by_device[device].append(seconds)
        for device, each in by_device.items():
            waits.add_metric([device, "median"], statistics.median(each))
            waits.add_metric([device, "max"], max(each))
        yield from (depth, oldest, jobs, workers, trials, waits)
