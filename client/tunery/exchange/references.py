"""What a dump's entries say of each other. Each may name only what has come before it."""

from tunery_core.dump.entries import DeviceEntry, Entry, JobEntry, ModelEntry, WorkloadEntry


class References:
    def __init__(self) -> None:
        self._devices: set[str] = set()
        self._jobs: set[str] = set()
        self._results: dict[str, int] = {}
        # With how many symbols each has.
        self._workloads: dict[str, int] = {}

    def fault_of(self, entry: Entry) -> str | None:
        """Without one, later entries may name it."""
        if isinstance(entry, DeviceEntry):
            self._devices.add(entry.device.name)
        elif isinstance(entry, WorkloadEntry):
            self._workloads[entry.key] = len(entry.symbols)
        elif isinstance(entry, ModelEntry):
            return None
        elif not isinstance(entry, JobEntry):
            return None if entry.job in self._jobs else f"a trial is of job {entry.job}, {_UNDESCRIBED}"
        elif self._workloads.get(entry.workload) != len(entry.sizes):
            return f"job {entry.id} is for the workload {entry.workload}, {_UNDESCRIBED}"
        elif entry.device not in self._devices:
            return f"job {entry.id} is for the device {entry.device}, {_UNDESCRIBED}"
        elif (
            entry.result
            and self._results.setdefault(entry.result.id, own := hash(repr(entry.schedule))) != own
        ):
            return f"the result of job {entry.id} has the id of another job's"
        else:
            self._jobs.add(entry.id)
        return None


_UNDESCRIBED = "which no entry before it describes"
