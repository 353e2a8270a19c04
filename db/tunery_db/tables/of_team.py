"""The fleet, and who may use it."""

from sqlalchemy import (
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Table,
    Text,
)

from tunery_db.tables.columns import Json, Serial, flag, metadata, required

devices = Table(
    "devices",
    metadata,
    Column("name", Text, primary_key=True),
    required("description", Json),
    flag("is_default"),
    flag("retired"),
)

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    required("device", Text, ForeignKey("devices.name")),
    required("versions", Json),
    required("emulates", Boolean),
    Column("confinement", Json),
    # What `tunery rules` lists.
    Column("rules", Json, nullable=False, server_default="[]"),
    required("seen_at", Double),
    flag("draining"),
)

# Never deleted: that there is one is what makes a server ask for one.
tokens = Table(
    "tokens",
    metadata,
    Column("id", Text, primary_key=True),
    required("name", Text),
    required("role", Text),
    Column("digest", Text, nullable=False, unique=True),
    required("created_at", Double),
    Column("revoked_at", Double),
    # Whether it is, or was, a server's TUNERY_ADMIN_TOKEN. Null where that may be so.
    Column("configured", Boolean),
    Column("projects", Json, nullable=False, server_default='["*"]'),
    Column("expires_at", Double),
    Column("last_used_at", Double),
)

audit = Table(
    "audit",
    metadata,
    Column("id", Serial, primary_key=True),
    required("created_at", Double),
    *(required(name, Text) for name in ("actor", "action", "detail")),
    Index("ix_audit_action", "action", "id"),
)

# Browsers that have signed in. Each is only as good as its token.
sessions = Table(
    "sessions",
    metadata,
    Column("digest", Text, primary_key=True),
    required("token", Text, ForeignKey("tokens.digest")),
    required("expires_at", Double),
)
