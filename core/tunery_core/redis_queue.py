"""Delivery through RQ, with one queue per device.

An RQ job here is a notice and nothing more. A worker takes it off the queue and looks in the ledger; it
never calls the function that a job names, so whoever can write to Redis still can't run code.
"""

import logging
import time
from collections.abc import Sequence

import redis
from rq import Queue
from rq.exceptions import DequeueTimeout
from rq.serializers import JSONSerializer

from tunery_core.errors import BadInput, Unavailable

log = logging.getLogger(__name__)

_NOTICE_SECONDS = 3600
_MOST_NOTICES = 256


class RedisDelivery:
    def __init__(self, url: str) -> None:
        try:
            self._redis = redis.Redis.from_url(url, socket_connect_timeout=3, socket_timeout=10)
        except ValueError:
            # Its own words may quote a part of the password.
            raise BadInput(
                "TUNERY_REDIS_URL is not a URL, such as redis://host:6379/0; percent-encode any password"
            ) from None

    def queue(self, name: str) -> Queue:
        return Queue(f"tunery-{name}", connection=self._redis, serializer=JSONSerializer)

    def notify(self, queue: str, tasks: int) -> None:
        try:
            notices = self.queue(queue)
            for _ in range(min(tasks, _MOST_NOTICES) - notices.count):
                notices.enqueue("tunery.notice", ttl=_NOTICE_SECONDS)
        except redis.RedisError as error:
            log.warning("Redis is out of reach; its work will be delivered again: %s", error)

    def wait(self, queues: Sequence[str], seconds: int) -> bool:
        try:
            watched = [self.queue(name) for name in queues]
            taken = Queue.dequeue_any(watched, seconds, connection=self._redis, serializer=JSONSerializer)
            if taken is not None:
                taken[1].intermediate_queue.remove(taken[0].id)
                taken[0].delete(remove_from_queue=False)
        except DequeueTimeout:
            return False
        except redis.RedisError as error:
            log.warning("Redis is out of reach; looking in the database instead: %s", error)
            time.sleep(seconds)
        return True

    def ping(self) -> None:
        try:
            self._redis.ping()
        except redis.RedisError as error:
            raise Unavailable(f"can't reach Redis: {error}") from None
