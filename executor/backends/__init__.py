"""Where attempts run. A backend only starts, stops and hears from workers; the store decides what counts."""

from typing import Protocol

from executor.jobs import Event, Job


class Backend(Protocol):
    def submit(self, job: Job) -> None:
        """Start a job. Its last event is an `Ended`, a `Taken` or a `Died`."""

    def events(self, timeout: float) -> list[Event]:
        """What has happened since the last call, waiting up to `timeout` seconds for something to."""

    def give_notice(self, hash: str) -> None:
        """Ask a running job to checkpoint and stop."""

    def kill(self, hash: str) -> None: ...

    def close(self) -> None: ...
