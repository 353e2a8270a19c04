"""`tunery serve` and `tunery worker`."""

import contextlib
import logging
import signal
import socket
import threading
import time
from collections.abc import Iterator

import uvicorn

from tunery.logs import log_to_stderr
from tunery_api.app import create_app
from tunery_api.reader import Reader
from tunery_api.service import Service
from tunery_backends.registry import BACKENDS
from tunery_backends.targets import UnusableGpu, local_devices, why_auto_is_unusable
from tunery_core.devices import Device, local_cpu
from tunery_core.errors import BadInput, Error
from tunery_core.hosts import is_loopback
from tunery_core.queue import Delivery, open_delivery
from tunery_core.sandbox.probe import why_unconfined
from tunery_core.settings import Settings
from tunery_db import tokens
from tunery_db.database import Database, DatabaseUnavailable
from tunery_worker.locks import free_card
from tunery_worker.worker import Worker

log = logging.getLogger("tunery")


def serve(settings: Settings, host: str, port: int) -> None:
    log_to_stderr(settings.log_format)
    with contextlib.ExitStack() as stack:
        service = Service(Database(settings.database), open_delivery(settings.redis_url))
        stack.callback(service.close)
        if settings.admin_token and not tokens.adopt_admin(service.db, settings.admin_token):
            log.warning("TUNERY_ADMIN_TOKEN was revoked or replaced, and no longer works; set a new one")
        if not is_loopback(host) and not tokens.callers(service.db):
            raise BadInput(
                f"can't listen on {host}: the server runs what it is sent and has no tokens, so it listens "
                "on loopback only. Make one first: tunery token create NAME --role admin"
            )
        service.why_unconfined = why_unconfined()
        if service.why_unconfined and tokens.callers(service.db):
            raise Error(f"this server has tokens, and {service.why_unconfined}")
        listener = stack.enter_context(_listen(host, port))
        service.delivery.ping()
        if settings.redis_url is None:
            service.why_gpu_is_unusable = why_auto_is_unusable()
            if service.why_gpu_is_unusable:
                log.error("%s", UnusableGpu(service.why_gpu_is_unusable))
            for devices in filter(
                None, (*(list(b.cards().values()) for b in BACKENDS.values()), [local_cpu(settings.threads)])
            ):
                stack.enter_context(_working_until_drained(service.db, service.delivery, devices))
        app = create_app(service, closing=lambda: server.should_exit)
        server: uvicorn.Server = uvicorn.Server(
            uvicorn.Config(
                app, log_config=None, access_log=False, proxy_headers=False, timeout_graceful_shutdown=5
            )
        )
        log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listener])


def work(settings: Settings, target: str) -> None:
    log_to_stderr(settings.log_format)
    if why := why_unconfined():
        raise Error(f"this worker {why}")
    with contextlib.closing(Reader()) as reader:
        devices = local_devices(target, settings.threads, reader.describe_target)
    # While Redis is down it finds its work in the database.
    delivery = open_delivery(settings.redis_url)
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(_once_it_is_up(settings.database)) as db,
        _working(db, delivery, devices) as worker,
    ):
        with contextlib.suppress(_Terminated):
            signal.signal(signal.SIGTERM, _terminate)
            log.info("worker %s is waiting for work on %s", worker.id, worker.device.name)
            worker.wait_until_drained()
            log.info("an admin has drained this worker")
            return
        log.info("finishing the task in hand; another signal gives it back at once")
        worker.drain()


def _once_it_is_up(url: str) -> Database:
    said = None
    while True:
        try:
            return Database(url, connections=1)
        except DatabaseUnavailable as error:
            if not error.may_pass:
                raise
            if said != (said := str(error)):
                log.warning("waiting, since this worker %s", error)
        time.sleep(1)


class _Terminated(BaseException):
    pass


def _terminate(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    raise _Terminated


@contextlib.contextmanager
def _working(db: Database, delivery: Delivery, devices: list[Device]) -> Iterator[Worker]:
    """On the CPU, or on the first of these GPUs that has no worker."""
    cards = {card: gpu for card, gpu in BACKENDS[devices[0].kind].cards().items() if gpu in devices}
    with free_card(cards) if cards else contextlib.nullcontext() as card:
        if card:
            log.info("taking the card %s", card)
        worker = Worker(db, delivery, cards[card] if card else devices[0], card=card)
        with contextlib.closing(worker), worker.running():
            yield worker


@contextlib.contextmanager
def _working_until_drained(db: Database, delivery: Delivery, devices: list[Device]) -> Iterator[None]:
    """A server's own worker. Once drained it leaves, and the server goes on."""
    own, leaving = contextlib.ExitStack(), threading.Lock()
    worker = own.enter_context(_working(db, delivery, devices))

    def leave_once_drained() -> None:
        worker.wait_until_drained()
        # It is never released: whichever comes first, this or the server's end, stops the worker.
        if leaving.acquire(blocking=False):
            own.close()
            log.info("an admin has drained worker %s; the server has it again after a restart", worker.id)

    (watcher := threading.Thread(target=leave_once_drained, daemon=True)).start()
    log.info("tuning here, on %s", worker.device.name)
    try:
        yield
    finally:
        own.close() if leaving.acquire(blocking=False) else watcher.join()


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise Error(f"can't listen on port {port}: {error.strerror}") from None
    # Connections inherit it. Without it, a reply's body waits for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
