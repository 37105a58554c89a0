"""Encrypted messages between a coordinator and one agent, as numbered files in the store."""

import contextlib
import math
import time
from typing import Any, Literal, TypedDict

from cryptography.fernet import Fernet

from executor.errors import StoreError
from executor.store.files import Files

_MAX_POLL_SECONDS = 2


class Batch(TypedDict):
    """What an agent sends. It is JSON, so that a rented machine cannot run code on the coordinator."""

    events: list[list[Any]]
    received: int  # How many messages it has taken.
    is_open: bool  # Whether it will take another job.


class Channel:
    """One end. A file is deleted when it has been read."""

    def __init__(self, files: Files, id: str, key: str, end: Literal["coordinator", "agent"]) -> None:
        self.sent = self.received = 0
        self._files, self._folder, self._cipher = files, f"agents/{id}", Fernet(key)
        self._outgoing, self._incoming = ("job", "events") if end == "coordinator" else ("events", "job")
        self._min_poll_seconds = 0.02 if files.local("") else 0.2
        self._expecting_since, self._polled = time.monotonic(), -math.inf

    def send(self, data: bytes) -> None:
        self.put(f"{self._outgoing}-{self.sent}", data)
        self.sent += 1

    def is_backed_up(self) -> bool:
        """Whether the other end has yet to read the last message."""
        return self._files.exists(f"{self._folder}/{self._outgoing}-{self.sent - 1}")

    def expect_a_reply(self) -> None:
        self._expecting_since = time.monotonic()

    def receive(self, at_once: bool = False) -> bytes | None:
        """The next message. Unless `at_once`, the store is asked less often as a wait grows longer."""
        now = time.monotonic()
        interval = min(max((now - self._expecting_since) / 10, self._min_poll_seconds), _MAX_POLL_SECONDS)
        if now - self._polled < interval and not at_once:
            return None
        name, self._polled = f"{self._incoming}-{self.received}", now
        if (data := self.get(name)) is not None:
            self.received, self._polled = self.received + 1, -math.inf
            with contextlib.suppress(OSError, StoreError):
                self._files.unlink(f"{self._folder}/{name}")
        return data

    def put(self, name: str, data: bytes) -> None:
        self._files.write(f"{self._folder}/{name}", self._cipher.encrypt(data))

    def get(self, name: str) -> bytes | None:
        sealed = self._files.read(f"{self._folder}/{name}")
        return None if sealed is None else self._cipher.decrypt(sealed)

    def remove(self) -> None:
        with contextlib.suppress(OSError, StoreError):
            self._files.remove(self._folder)
