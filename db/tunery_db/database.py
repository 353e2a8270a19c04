"""Opens SQLite or PostgreSQL, brings its schema up to date, and hides how the two differ."""

import contextlib
import fcntl
import importlib
import os
import re
import shutil
import tempfile
import weakref
from collections import namedtuple
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement

from tunery_core.errors import BadInput, NotFound, Unavailable
from tunery_core.private import private, shut_others_out
from tunery_core.settings import READINGS
from tunery_db.engines import postgresql_engine, read_only_engine, sqlite_engine
from tunery_db.tables import metadata

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql, sqlite

_MIGRATIONS = Path(__file__).parent / "migrations/versions"
_ERASED = "erased"
_PASSING = (
    r"Connection refused|timeout|resolve host|No route|Is the server running|closed the connection"
    r"|database system is|too many clients|terminating connection|is locked|is busy"
)


class Now(FunctionElement[float]):
    """The database's clock, which every machine shares."""

    type = sa.Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _postgresql_now(*_: Any, **__: Any) -> str:
    return "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"


class NoDatabase(NotFound):
    """Nothing has been stored there."""


class DatabaseUnavailable(Unavailable):
    """Its message has the database's address, which is not for a server's callers."""

    @property
    def may_pass(self) -> bool:
        """It is down, busy or on its way up; and has not refused this user, or run out of room."""
        return bool(re.search(_PASSING, str(self)))


class Database:
    """It keeps at most `connections` open to PostgreSQL, and opens new ones after a restart.

    Without `create`, it raises NoDatabase where it would make the file or the tables.
    """

    def __init__(self, url: str, connections: int = 10, create: bool = True) -> None:
        parsed = _parsed(url)
        self._compiled: dict[sa.Executable, tuple[str, Any]] = {}
        # The query may hold a password too.
        shown = {key: parsed.query[key] for key in ("host", "port") if key in parsed.query}
        self._shown = parsed.set(query=shown).render_as_string(hide_password=True)
        if parsed.get_backend_name() in ("postgresql", "postgres"):
            self.engine = postgresql_engine(parsed, connections)
            self._migrate(create)
        elif parsed.get_backend_name() == "sqlite" and parsed.database not in (None, "", ":memory:"):
            path = Path(str(parsed.database))
            if os.path.exists(path) and not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
                self._open_read_only(path)
                return
            self.engine = sqlite_engine(parsed)
            with self._opening(path, create):
                self._migrate(create)
        else:
            raise BadInput(f"TUNERY_DATABASE_URL must name PostgreSQL or a SQLite file, not {self._shown}")

    @contextlib.contextmanager
    def read(self) -> Iterator[sa.Connection]:
        with self._errors(), self.engine.connect() as connection:
            yield connection

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """For reads that follow references, so that no deletion comes between them."""
        with self._errors(), self.engine.execution_options(snapshot=True).begin() as connection:
            yield connection

    @contextlib.contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """One transaction."""
        with self._errors(), self.engine.execution_options(writes=True).begin() as connection:
            yield connection
            erased = connection.info.pop(_ERASED, False)
        if erased:
            # Whoever closes the database last does so too.
            with contextlib.suppress(Unavailable):
                self._outside_a_transaction("PRAGMA wal_checkpoint(TRUNCATE)")

    def fetch(self, statement: "sa.Select[*tuple[Any, ...]]", **values: Any) -> list[Any]:
        """For a statement that is made once and run for every request. It skips most of SQLAlchemy's work."""
        if self.engine.name != "postgresql":
            with self.read() as connection:
                return list(connection.execute(statement, values))
        if statement not in self._compiled:
            names = [column.name for column in statement.selected_columns]
            self._compiled[statement] = str(statement.compile(self.engine)), namedtuple("Row", names)
        (text, row), dbapi = self._compiled[statement], self.engine.dialect.loaded_dbapi
        try:
            with self._errors(), contextlib.closing(self.engine.raw_connection()) as pooled:
                cursor: Any = pooled.cursor()
                return list(map(row._make, cursor.execute(text, values, prepare=True).fetchall()))
        except dbapi.OperationalError as error:
            raise self._unavailable(error) from None

    def insert(self, table: sa.Table) -> "postgresql.Insert | sqlite.Insert":
        """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
        # Only the dialect in use, since each is slow to import.
        return importlib.import_module(f"sqlalchemy.dialects.{self.engine.name}").insert(table)

    def ping(self) -> None:
        with self.read() as connection:
            connection.execute(sa.select(1))

    def close(self) -> None:
        self.engine.dispose()

    def _migrate(self, create: bool) -> None:
        with self.read() as connection:
            revisions = _revisions(connection)
        if revisions == [newest_revision()]:
            return
        if not revisions and not create:
            self.close()
            raise NoDatabase(f"the database {self._shown} holds nothing of Tunery's")
        # Imported here, since Alembic is slow to import and the schema is nearly always current.
        from tunery_db.migrations import upgrade

        # What a migration deletes must leave SQLite's files too, and so must what earlier releases deleted.
        erases = self.engine.name == "sqlite" and bool(revisions) and revisions[0] < newest_revision()
        if erases:
            self._outside_a_transaction("VACUUM")
        with self.write() as connection:
            if self.engine.name == "postgresql":
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '10min'")
                connection.execute(
                    sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtext("tunery schema")))
                )
            upgrade(connection)
        if erases:
            self._outside_a_transaction("PRAGMA wal_checkpoint(TRUNCATE)")

    def _open_read_only(self, path: Path) -> None:
        """One that needs a migration is read from a migrated copy."""
        self.engine = read_only_engine(path)
        with self.read() as connection:
            if _revisions(connection) == [newest_revision()]:
                return
        folder = tempfile.mkdtemp(prefix="tunery-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        copy = Path(folder, path.name)
        self._outside_a_transaction("VACUUM INTO ?", str(copy))
        self.close()
        Database(sa.URL.create("sqlite", database=str(copy)).render_as_string(), create=False).close()
        self.engine = read_only_engine(copy)

    def _outside_a_transaction(self, statement: str, *values: str) -> None:
        try:
            with contextlib.closing(self.engine.raw_connection()) as pooled:
                pooled.cursor().execute(statement, values)
        except self.engine.dialect.loaded_dbapi.Error as error:
            raise self._unavailable(error) from None

    @contextlib.contextmanager
    def _opening(self, path: Path, create: bool) -> Iterator[None]:
        """SQLite doesn't wait its turn when two processes switch a new file to WAL."""
        files = [path.with_name(path.name + ending) for ending in ("", "-wal", "-shm", ".lock")]
        try:
            if not create and not path.exists():
                raise NoDatabase(f"there is no database {path}")
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            lock = open(files[-1], "a", opener=private)  # noqa: SIM115
            if not path.exists():
                # SQLite gives its other files this one's mode.
                path.touch(0o600)
            # A folder that holds other things too is not Tunery's to shut.
            own = {*(file.name for file in files), READINGS} >= {
                found.name for found in path.parent.glob("*")
            }
        except OSError as error:
            raise DatabaseUnavailable(f"can't open the database {self._shown}: {error}") from None
        for shut in [*files, *[path.parent] * (own or path.parent.name == ".tunery")]:
            shut_others_out(shut)
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.IntegrityError, sa.exc.DataError, sa.exc.ProgrammingError):
            raise
        except sa.exc.TimeoutError:
            raise DatabaseUnavailable(f"every connection to the database {self._shown} is busy") from None
        except sa.exc.DBAPIError as error:
            raise self._unavailable(error.orig) from None

    def _unavailable(self, cause: BaseException | None) -> Unavailable:
        return DatabaseUnavailable(f"can't use the database {self._shown}: {' '.join(str(cause).split())}")


class EmptyDatabase(Database):
    """Stands for one that has not been made, so that looking there makes none."""

    def __init__(self) -> None:
        self._compiled, self._shown = {}, "in memory"
        self.engine = sa.create_engine(
            "sqlite://", poolclass=sa.QueuePool, connect_args={"check_same_thread": False}
        )

        @sa.event.listens_for(self.engine, "connect")
        def add_tables(connection: Any, _: Any) -> None:
            for table in metadata.tables.values():
                connection.execute(str(sa.schema.CreateTable(table).compile(dialect=self.engine.dialect)))


def erase(connection: sa.Connection, table: sa.Table, which: sa.ColumnElement[bool]) -> int:
    """Deletes and counts rows. Once that is committed, their copies in SQLite's write-ahead log go too."""
    count = connection.execute(table.delete().where(which)).rowcount
    if count and connection.dialect.name == "sqlite":
        connection.info[_ERASED] = True
    return count


def _parsed(url: str) -> sa.URL:
    """No error quotes it: the password may lie anywhere in a URL that is malformed."""
    with contextlib.suppress(sa.exc.ArgumentError, ValueError):
        parsed = sa.make_url(url)
        misread = "@" in f"{parsed.host}{parsed.database}" or "password=" in url.rpartition("@")[0]
        if parsed.get_backend_name() == "sqlite" or not misread:
            return parsed
    raise BadInput(
        "TUNERY_DATABASE_URL is not a URL, such as postgresql://user@host/tunery; percent-encode any password"
    )


def newest_revision() -> str:
    """A migration's file is named after its revision, as `v0001_first_tables.py` is."""
    return max(file.name[1:].partition("_")[0] for file in _MIGRATIONS.glob("v*.py"))


def _revisions(connection: sa.Connection) -> list[str]:
    if not sa.inspect(connection).has_table("alembic_version"):
        return []
    return list(connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalars())
