"""How each kind of database is connected to, and how its transactions begin."""

import select
import sqlite3
import sys
from pathlib import Path
from typing import Any

import sqlalchemy as sa


def postgresql_engine(url: sa.URL, connections: int) -> sa.Engine:
    # So that a server that vanished without a word is given up on.
    patience = {
        "connect_timeout": 5,
        "keepalives_idle": 10,
        "keepalives_interval": 5,
        "tcp_user_timeout": 20_000,
    }
    engine = sa.create_engine(
        url.set(drivername="postgresql+psycopg"),
        pool_size=connections,
        max_overflow=0,
        connect_args={
            # A read is then one round trip.
            "autocommit": True,
            "prepare_threshold": None,
            **{k: v for k, v in patience.items() if k not in url.query},
        },
    )

    @sa.event.listens_for(engine, "connect")
    def allow_prepared_statements(connection: Any, _: Any) -> None:
        # One belongs to a session, and a pooler may give each transaction another. It makes up the id too.
        if connection.execute("SELECT pg_backend_pid()").fetchone()[0] == connection.info.backend_pid:
            # Only where a statement asks for it.
            connection.prepare_threshold = sys.maxsize

    @sa.event.listens_for(engine, "checkout")
    def replace_if_closed(connection: Any, *_: Any) -> None:
        # A server says nothing to an idle connection but that it is closed. A ping would cost a round trip.
        waiting = select.poll()
        waiting.register(connection.fileno(), select.POLLIN)
        if waiting.poll(0):
            raise sa.exc.DisconnectionError

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        if connection.get_execution_options().get("writes"):
            # A process that freezes in a transaction loses its locks.
            connection.exec_driver_sql("BEGIN; SET LOCAL idle_in_transaction_session_timeout = '5s'")
        elif connection.get_execution_options().get("snapshot"):
            connection.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ")

    return engine


def read_only_engine(path: Path) -> sa.Engine:
    def connect() -> sqlite3.Connection:
        # Without a write-ahead log nobody is writing, and SQLite could not make the files for one.
        mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
        return sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True, timeout=30)

    return sa.create_engine("sqlite://", creator=connect, poolclass=sa.NullPool)


def sqlite_engine(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(url, connect_args={"timeout": 30, "isolation_level": None})

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA secure_delete = ON")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        # A transaction that reads first can't wait for the write lock later; it fails.
        connection.exec_driver_sql(
            "BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN"
        )

    return engine
