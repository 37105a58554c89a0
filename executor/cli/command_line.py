"""What `python EXPERIMENT.py` and `stepwell sweep` share: their flags, their output and their exit status."""

import argparse
import contextlib
import dataclasses
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from executor.config.settings import Settings, load_settings
from executor.driver.interrupts import Interrupted
from executor.errors import RunFailed, StoreError, UsageError
from executor.store import space
from stepwell_common.strict_json import strict_json
from stepwell_common.text import printable

if TYPE_CHECKING:  # Commands that only read a store use this module too, and need no driver.
    from executor.driver.session import Session

launch_in_progress: argparse.Namespace | None = None  # Its flags also hold for a `run` in the code it calls.


def settings_from(args: argparse.Namespace) -> Settings:
    settings = load_settings(store=args.store, workers=args.workers, budget=args.budget)
    return dataclasses.replace(settings, regions={}, coordinator=None) if args.local else settings


@contextlib.contextmanager
def json_output(wanted: bool) -> Iterator[Callable[[Any], None]]:
    """Gives a function that prints the JSON document. If one is wanted, all else goes to standard error."""
    if not wanted:
        yield lambda document: None
        return
    documents: list[Any] = []
    # Before any flush, so that what the script printed earlier, if it is still buffered, moves too.
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield documents.append
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
        for document in documents:
            print(strict_json(document), flush=True)


def exit_status(command: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    """Run a command, and turn the errors that we raise on purpose into a message and a status."""
    global launch_in_progress
    launch_in_progress = args if hasattr(args, "detach") else None
    escape_unprintable()
    try:
        may_detach = hasattr(args, "detach") and not (args.dry_run or args.debug)
        if may_detach and (args.detach or settings_from(args).regions):
            from executor.driver import background

            background.split(args.detach, args.json)
        return command(args)
    except (UsageError, StoreError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except UnicodeError as error:
        if sys.getfilesystemencoding() != "ascii":
            raise
        print(f"error: {error}. This locale has only ASCII. Set PYTHONUTF8=1.", file=sys.stderr)
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except OSError as error:
        if not space.is_full(error):
            raise
        print(f"error: {printable(space.full_message(error.filename))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        again = "without --force " if getattr(args, "force", None) else ""
        if isinstance(interrupt, Interrupted):
            print(f"Stopped. Run the same command {again}to resume.", file=sys.stderr)
        return getattr(interrupt, "exit_status", 130)
    finally:
        launch_in_progress = None


def escape_unprintable() -> None:
    """Have standard output escape what the locale cannot show, as standard error does."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")


def cost_as_json(session: "Session") -> dict[str, Any]:
    spent = session.spend.spent
    return {"cost": {"usd": spent.usd, "known_usd": spent.known, "paused": session.is_paused}}


def raise_if_failed(session: "Session") -> None:
    """For a launch from Python code, which must not go on without its results."""
    from executor.plan.state import State

    if failed := [each for each in session.steps.values() if each.state is State.FAILED]:
        raise RunFailed(
            "\n\n".join(f"{each.node.name} failed:\n{each.error}\nLog: {each.log}" for each in failed)
        )
    if session.is_paused:
        raise RunFailed(session.halted)


def conclude(session: "Session") -> int:
    """Print how the launch went. Returns the exit status."""
    from executor.driver.display.summary import print_warnings, tally
    from executor.plan.state import State

    steps = session.steps.values()
    failed = [step.node.name for step in steps if step.state is State.FAILED]
    spent = session.spend.spent
    print_warnings(steps)
    print(tally(steps) + (f". This launch cost {spent}." if spent.known else ""))
    if session.is_paused:
        print(session.halted, file=sys.stderr)
    elif session.halted:
        print(
            f"{session.halted} The rest were not started: fix the error, and run it again.", file=sys.stderr
        )
    if failed:
        more = f" and {len(failed) - 10} more" if len(failed) > 10 else ""
        print(
            f"Failed: {', '.join(failed[:10])}{more}. Running it again retries only what is unfinished.",
            file=sys.stderr,
        )
    return 1 if failed or session.is_paused else 0
