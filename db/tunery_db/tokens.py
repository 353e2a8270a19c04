"""Tokens. Only their hashes are stored."""

import hashlib
import secrets
from typing import Any

import sqlalchemy as sa

from tunery_core.errors import BadInput, NotFound
from tunery_core.wire import Page, Token, TokenRequest
from tunery_db.database import Database, Now
from tunery_db.paging import page
from tunery_db.records import Caller, moment, new_id
from tunery_db.tables import sessions, tokens

SESSION_SECONDS = 30 * 24 * 3600
_SHORTEST = 32
_ALL = sa.select(tokens.c.digest, tokens.c.name, tokens.c.role, tokens.c.revoked_at)


def digest_of(secret: str) -> str:
    """A secret is random and long, so a fast hash is enough."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create(db: Database, request: TokenRequest) -> Token:
    secret = f"tunery_{secrets.token_urlsafe(32)}"
    insert = tokens.insert().values(_row(request, secret)).returning(tokens)
    with db.write() as connection:
        return _token(connection.execute(insert).one()).model_copy(update={"secret": secret})


def adopt_admin(db: Database, secret: str) -> bool:
    """For a token from a deployment's own secrets. It revokes the one that it replaces.

    Once revoked it stays so, and revokes no other. Returns whether it is valid.
    """
    if len(secret := secret.strip()) < _SHORTEST or not secret.isascii() or not secret.isprintable():
        raise BadInput(
            f"TUNERY_ADMIN_TOKEN needs {_SHORTEST} random letters and digits: openssl rand -hex 32"
        )
    row = _row(TokenRequest(name="admin", role="admin"), secret)
    own, others = tokens.c.digest == row["digest"], tokens.c.digest != row["digest"]
    with db.write() as connection:
        connection.execute(db.insert(tokens).values(row).on_conflict_do_nothing())
        marked = tokens.update().where(own).values(configured=True)
        since, revoked = connection.execute(marked.returning(tokens.c.created_at, tokens.c.revoked_at)).one()
        if revoked is None:
            # One of unknown origin that is younger than this one can't have been replaced by it.
            replaced = sa.func.coalesce(tokens.c.configured, tokens.c.created_at <= since)
            live = others, tokens.c.revoked_at.is_(None)
            connection.execute(tokens.update().where(*live, replaced).values(revoked_at=Now()))
            connection.execute(tokens.update().where(tokens.c.configured.is_(None)).values(configured=False))
    return revoked is None


def callers(db: Database) -> dict[str, Caller | None]:
    """By the digest of every token that there has been; None for one that is revoked."""
    return {digest: None if revoked else Caller(name, role) for digest, name, role, revoked in db.fetch(_ALL)}


def list_tokens(db: Database, limit: int, cursor: str | None) -> Page[Token]:
    with db.read() as connection:
        return page(connection, sa.select(tokens), tokens.c.id, _token, limit, cursor)


def revoke(db: Database, id_or_name: str) -> list[Token]:
    """One token, or all of a user's."""
    named = (tokens.c.id == id_or_name) | (tokens.c.name == id_or_name)
    update = tokens.update().where(named).values(revoked_at=sa.func.coalesce(tokens.c.revoked_at, Now()))
    with db.write() as connection:
        rows = connection.execute(update.returning(tokens)).all()
    if not rows:
        raise NotFound(f"there is no token with the id or the name {id_or_name[:80]}")
    return list(map(_token, rows))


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


def _row(request: TokenRequest, secret: str) -> dict[str, Any]:
    made = {"id": new_id(), "digest": digest_of(secret), "created_at": Now(), "configured": False}
    return request.model_dump() | made


def _token(row: Any) -> Token:
    times = {"created_at": moment(row.created_at), "revoked_at": row.revoked_at and moment(row.revoked_at)}
    return Token.model_validate({**row._mapping, **times})
