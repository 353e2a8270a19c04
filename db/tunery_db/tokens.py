"""Tokens. Only their hashes are stored."""

import functools
import hashlib
import secrets
from typing import Any

import sqlalchemy as sa

from tunery_core.errors import BadInput, Denied, NotFound
from tunery_core.upkeep import Token, TokenRequest
from tunery_core.wire import Page
from tunery_db import audit
from tunery_db.database import Database, Now
from tunery_db.paging import page
from tunery_db.records import LOCAL, Caller, Projects, listed, moment, new_id, projects_of
from tunery_db.tables import sessions, tokens

SESSION_SECONDS = 30 * 24 * 3600
_SHORTEST = 32
_CONFIGURED = "TUNERY_ADMIN_TOKEN"
_EXPIRED = (tokens.c.expires_at <= Now()).label("expired")
_ALL = sa.select(
    *tokens.c["digest", "revoked_at"],
    _EXPIRED,
    *tokens.c["name", "role", "id"],
    tokens.c.projects,
)
# A token is only ever made, revoked or left to expire, so these change whenever what it may do does.
_TALLY = sa.select(
    sa.func.count().label("made"),
    sa.func.max(tokens.c.created_at).label("latest"),
    sa.func.count(tokens.c.revoked_at).label("revoked"),
    sa.func.count().filter(_EXPIRED).label("expired"),
)


class Callers(dict[str, Caller | None]):
    """By the digest of every token that there has been; None for one that is revoked or has `expired`."""

    expired: frozenset[str] = frozenset()


def digest_of(secret: str) -> str:
    """A secret is random and long, so a fast hash is enough."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create(db: Database, request: TokenRequest, by: Caller = LOCAL) -> Token:
    if request.projects:
        projects = by.among(request.projects)
    else:
        projects = by.projects if request.role == "admin" else frozenset([by.project_for(None)])
    secret = f"tunery_{secrets.token_urlsafe(32)}"
    with db.write() as connection:
        row = connection.execute(
            tokens.insert().values(_row(request, projects, secret)).returning(tokens)
        ).one()
        audit.record(connection, by.name, "token_create", _described(row))
    return _token(row).model_copy(update={"secret": secret})


def adopt_admin(db: Database, secret: str) -> bool:
    """For a token from a deployment's own secrets. It revokes the one that it replaces.

    Once revoked it stays so, and revokes no other. Returns whether it is valid.
    """
    if len(secret := secret.strip()) < _SHORTEST or not secret.isascii() or not secret.isprintable():
        raise BadInput(
            f"TUNERY_ADMIN_TOKEN needs {_SHORTEST} random letters and digits: openssl rand -hex 32"
        )
    row = _row(TokenRequest(name="admin", role="admin"), None, secret)
    own, others = tokens.c.digest == row["digest"], tokens.c.digest != row["digest"]
    with db.write() as connection:
        for new in connection.execute(
            db.insert(tokens).values(row).on_conflict_do_nothing().returning(tokens)
        ).all():
            audit.record(connection, _CONFIGURED, "token_create", _described(new))
        marked = tokens.update().where(own).values(configured=True)
        since, revoked = connection.execute(marked.returning(tokens.c.created_at, tokens.c.revoked_at)).one()
        if revoked is None:
            # One of unknown origin that is younger than this one can't have been replaced by it.
            replaced = sa.func.coalesce(tokens.c.configured, tokens.c.created_at <= since)
            live = others, tokens.c.revoked_at.is_(None)
            _revoke(connection, _CONFIGURED, *live, replaced)
            connection.execute(tokens.update().where(tokens.c.configured.is_(None)).values(configured=False))
    return revoked is None


def callers(db: Database) -> Callers:
    return _callers_at(db, tuple(db.fetch(_TALLY)[0]))


@functools.lru_cache(1)
def _callers_at(db: Database, tally: tuple[Any, ...]) -> Callers:
    with db.read() as connection:
        rows = connection.execute(_ALL).all()
    found = Callers((row.digest, None) for row in rows)
    for row in (row for row in rows if not (row.revoked_at or row.expired)):
        found[row.digest] = Caller(row.name, row.role, projects_of(row.projects), row.id)
    found.expired = frozenset(row.digest for row in rows if row.expired and not row.revoked_at)
    return found


def mark_used(db: Database, token: str) -> None:
    with db.write() as connection:
        connection.execute(tokens.update().where(tokens.c.id == token).values(last_used_at=Now()))


def list_tokens(db: Database, limit: int, cursor: str | None, by: Caller = LOCAL) -> Page[Token]:
    with db.read() as connection:
        theirs = [row.id for row in connection.execute(sa.select(tokens)) if _is_theirs(row, by)]
        return page(
            connection, sa.select(tokens).where(tokens.c.id.in_(theirs)), tokens.c.id, _token, limit, cursor
        )


def revoke(db: Database, id_or_name: str, by: Caller = LOCAL) -> list[Token]:
    """One token, or all of a user's. An admin who came with a token must leave one that can do as much."""
    with db.write() as connection:
        # All of them, so that two admins can't revoke each other at once.
        every = sa.select(tokens, _EXPIRED).order_by(tokens.c.id)
        rows = connection.execute(every.with_for_update(key_share=True)).all()
        named = {row.id for row in rows if id_or_name in (row.id, row.name) and _is_theirs(row, by)}
        if not named:
            raise NotFound(f"there is no token with the id or the name {id_or_name[:80]}")
        admins = (row for row in rows if row.role == "admin" and not (row.revoked_at or row.expired))
        left = (
            Caller(row.name, row.role, projects_of(row.projects)) for row in admins if row.id not in named
        )
        if by.token and not any(admin.has_all(by.projects) for admin in left):
            raise Denied("that would revoke the last admin's token; make another admin's first")
        _revoke(connection, by.name, tokens.c.id.in_(named), tokens.c.revoked_at.is_(None))
        return list(map(_token, connection.execute(sa.select(tokens).where(tokens.c.id.in_(named)))))


def _revoke(connection: sa.Connection, by: str, *which: sa.ColumnElement[bool]) -> None:
    for row in connection.execute(
        tokens.update().where(*which).values(revoked_at=Now()).returning(tokens)
    ).all():
        audit.record(connection, by, "token_revoke", _described(row))


def _is_theirs(token: Any, admin: Caller) -> bool:
    return admin.has_all(projects_of(token.projects))


def _described(token: Any) -> str:
    return f"token {token.id} of {token.name}: {token.role} in {', '.join(token.projects)}"


def open_session(db: Database, secret: str, token_digest: str) -> None:
    row = {"digest": digest_of(secret), "token": token_digest, "expires_at": Now() + SESSION_SECONDS}
    with db.write() as connection:
        connection.execute(sessions.delete().where(sessions.c.expires_at < Now()))
        connection.execute(sessions.insert().values(row))


def session_token(db: Database, secret: str) -> str | None:
    """The digest of the token that the session was opened with, while it lasts."""
    live = sessions.c.digest == digest_of(secret), sessions.c.expires_at > Now()
    with db.read() as connection:
        return connection.execute(sa.select(sessions.c.token).where(*live)).scalar()


def close_session(db: Database, secret: str) -> None:
    with db.write() as connection:
        connection.execute(sessions.delete().where(sessions.c.digest == digest_of(secret)))


def _row(request: TokenRequest, projects: Projects, secret: str) -> dict[str, Any]:
    made = {"id": new_id(), "digest": digest_of(secret), "created_at": Now(), "configured": False}
    lasts = {"expires_at": Now() + request.expires_in_days * 86400} if request.expires_in_days else {}
    return {"name": request.name, "role": request.role, "projects": listed(projects), **made, **lasts}


def _token(row: Any) -> Token:
    times = {name: at and moment(at) for name, at in row._mapping.items() if name.endswith("_at")}
    return Token.model_validate({**row._mapping, **times})
