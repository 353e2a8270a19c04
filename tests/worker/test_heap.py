import subprocess
import sys
import threading

from tunery_worker import heap
from tunery_worker.heap import Heap

PROGRAM = """
import numpy as np
from tunery_core.sandbox.wear import resident_bytes
from tunery_worker.heap import Heap, keep_freed_memory

keep_freed_memory()
before = resident_bytes()
np.ones(64 << 20, np.uint8)
print(resident_bytes() - before)
Heap(lambda: print(resident_bytes() - before)).job_ends()
"""


def test_a_freed_array_stays_until_its_job_ends():
    kept, left = map(int, subprocess.check_output([sys.executable, "-c", PROGRAM]).split())
    assert kept > 60 << 20 and left < 8 << 20


def test_much_memory_is_handed_on_to_a_few_jobs_in_a_row(monkeypatch):
    monkeypatch.setattr(heap, "resident_bytes", lambda: 2 << 30)
    ended, emptied_after = [], []
    own = Heap(lambda: emptied_after.append(len(ended)), idle_seconds=600)
    for job in range(10):
        own.job_begins()
        ended.append(job)
        own.job_ends()
    assert emptied_after == [5, 10]


def test_an_idle_child_returns_it(monkeypatch):
    monkeypatch.setattr(heap, "resident_bytes", lambda: 2 << 30)
    emptied = threading.Event()
    Heap(emptied.set, idle_seconds=0.01).job_ends()
    assert emptied.wait(30)
