"""The kinds of column and index that the tables are made of."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Text,
    false,
    text,
)

from tunery_core.wire import DEFAULT_PROJECT

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
    }
)

# SQLite counts up only a key that is declared INTEGER.
Serial = BigInteger().with_variant(Integer(), "sqlite")
Json = JSON(none_as_null=True)


def required(name: str, kind: Any, *constraints: Any) -> Column[Any]:
    return Column(name, kind, *constraints, nullable=False)


def flag(name: str) -> Column[Any]:
    return Column(name, Boolean, nullable=False, server_default=false())


def project(primary_key: bool = False) -> Column[Any]:
    return Column("project", Text, nullable=False, primary_key=primary_key, server_default=DEFAULT_PROJECT)


def partial_index(name: str, column: str, condition: str) -> Index:
    return Index(name, column, postgresql_where=text(condition), sqlite_where=text(condition))


def slot(primary_key: bool = False) -> list[Column[Any]]:
    """What a timing belongs to. `sizes` is the shape by position, such as "16,8"."""
    return [
        Column("workload", Text, ForeignKey("workloads.key"), nullable=False, primary_key=primary_key),
        Column("sizes", Text, nullable=False, primary_key=primary_key),
        Column("device", Text, ForeignKey("devices.name"), nullable=False, primary_key=primary_key),
        Column("tvm_version", Text, nullable=False, primary_key=primary_key),
        # Whether packing was allowed.
        Column("pack", Boolean, nullable=False, primary_key=primary_key),
    ]
