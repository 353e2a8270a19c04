"""The web application in this process, with tokens."""

import contextlib

from starlette.testclient import TestClient

from tunery_api.app import create_app
from tunery_api.service import Service
from tunery_core.queue import LocalDelivery
from tunery_core.upkeep import TokenRequest
from tunery_db import tokens


@contextlib.contextmanager
def site_on(db):
    """Yields a function from a new token's name, role and projects to a client that has it."""
    with contextlib.closing(Service(db, LocalDelivery())) as service, TestClient(create_app(service)) as http:

        def user(name, role, *projects, **more):
            token = tokens.create(
                db, TokenRequest(name=name, role=role, projects=list(projects) or None, **more)
            )

            def ask(method, path, **options):
                headers = {"Authorization": f"Bearer {token.secret}"} | options.pop("headers", {})
                return http.request(method, path, headers=headers, follow_redirects=False, **options)

            ask.token, ask.http = token, http
            return ask

        yield user
