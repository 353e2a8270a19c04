import gc
import os
import secrets
import signal

import psycopg
import pytest
import redis

from tests.support import servers
from tunery_db.database import Database

pytest_plugins = ["tests.support.sampling"]

# Two threads on any machine, so that threaded kernels are tested, and no developer's settings leak in.
os.environ["TVM_NUM_THREADS"] = "2"
for name in [name for name in os.environ if name.startswith("TUNERY_")]:
    del os.environ[name]
# A shell's background job ignores SIGINT, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--fault-jobs", type=int, default=6, help="how many jobs the fault run tunes")
    parser.addoption("--all-gpus", action="store_true", help="tune every sample for t4, a100 and h100")


def pytest_collection_finish():
    # Or every full collection walks through all of TVM and PyTorch.
    gc.freeze()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNERY_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def own_account(monkeypatch):
    """For an application that is asked in this process, where no socket tells who is asking."""
    monkeypatch.setattr("tunery_api.guard.account_of", lambda *_: os.geteuid())


@pytest.fixture(scope="session")
def postgresql_server():
    with servers.postgresql() as url:
        yield url


@pytest.fixture
def postgresql_url(postgresql_server):
    name = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(f"{postgresql_server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{postgresql_server}/{name}"


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'tunery.db'}"
    return request.getfixturevalue("postgresql_url")


@pytest.fixture
def db(database_url):
    database = Database(database_url)
    yield database
    database.close()


@pytest.fixture(scope="session")
def redis_server():
    with servers.redis_server() as url:
        yield url


@pytest.fixture
def redis_url(redis_server):
    redis.Redis.from_url(redis_server).flushall()
    return redis_server
