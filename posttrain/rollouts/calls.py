"""Calls users' rewards and environments, which may be slow or `async`, once for a whole gang."""

import asyncio
import functools
import inspect
import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from executor import UsageError
from posttrain.data.rows import column_name

_CONCURRENT_CALLS = 64


@dataclass(frozen=True)
class Caller:
    """One event loop serves the whole run, since an `async` client is tied to the loop that it first saw.

    `heartbeat` tells the executor that the step is slow, and not hung.
    """

    pool: ThreadPoolExecutor
    threads: list[ThreadPoolExecutor]  # of one thread each, as an SQLite connection is tied to one
    loop: asyncio.AbstractEventLoop
    heartbeat: Callable[[], None]

    def call(self, function: Callable, /, *arguments: Any, **keywords: Any) -> Any:
        """Call a function in this thread, and wait for its result if it is `async` or a generator."""
        with _exit_as_error():
            result = function(*arguments, **keywords)
            if not inspect.isawaitable(result):
                return list(result) if isinstance(result, Iterator) else result

        async def awaited() -> Any:
            with _exit_as_error():
                return await result

        return asyncio.run_coroutine_threadsafe(awaited(), self.loop).result()

    def submit[T, R](self, function: Callable[[T], R], argument: T, thread: int | None = None) -> Future[R]:
        """Start a call. Those with the same `thread` run in the same one."""
        pool = self.pool if thread is None else self.threads[thread % len(self.threads)]
        return pool.submit(function, argument)

    def results[T](self, calls: list[Future[T]]) -> list[T]:
        """Wait for the calls. Once one has failed, no more start."""
        try:
            for call in as_completed(calls):
                call.result()
                self.heartbeat()
        finally:
            for call in calls:
                call.cancel()
        return [call.result() for call in calls]


@contextmanager
def open_caller(heartbeat: Callable[[], None] = lambda: None) -> Iterator[Caller]:
    pool = ThreadPoolExecutor(_CONCURRENT_CALLS)
    threads = [ThreadPoolExecutor(1) for _ in range(_CONCURRENT_CALLS)]
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield Caller(pool, threads, loop, heartbeat)
    finally:
        for each in (pool, *threads):
            each.shutdown(cancel_futures=True)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def _exit_as_error() -> Iterator[None]:
    """A reward that runs the model's code may exit, which would end the step or the loop unexplained."""
    try:
        yield
    except SystemExit as error:
        raise RuntimeError(f"exit({error.code!r}) was called") from error


def keywords_for(function: Callable, offered: dict[str, Any], what: str) -> dict[str, Any]:
    """Choose the keywords that a function takes. The column "Right Answer" is also `right_answer`."""
    parameters = inspect.signature(function).parameters.values()
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    chosen = dict(offered) if takes_any else {}
    known = {column_name(name): value for name, value in offered.items()} | offered
    for each in parameters:
        if each.name in known:
            chosen[each.name] = known[each.name]
        elif each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            raise UsageError(
                f"{what} takes {each.name!r}, which is not a column of the data. It can take "
                f"{', '.join(offered)}."
            )
    return chosen


def name_of(function: Callable) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def on_first_host[T](compute: Callable[[], T]) -> T:
    """Give every host the first one's result. A reward may be random or cost money, and hosts must agree."""
    if jax.process_count() == 1:
        return compute()
    data = pickle.dumps(compute()) if jax.process_index() == 0 else b""
    size = 1 << int(process_allgather(np.int32(len(data)))[0]).bit_length()  # Each size is compiled.
    return pickle.loads(process_allgather(np.frombuffer(data.ljust(size), np.uint8))[0].tobytes())
