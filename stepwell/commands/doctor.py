"""`stepwell doctor`: check this machine and each region with a small real job.

Each place gets a process of its own, so that all are checked at once, and one that hangs can be stopped.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from secrets import token_hex

from executor import Resources, UsageError
from executor.api import Settings, Store, load_settings, local_path
from executor.api.health import remove_folder
from stepwell.commands.arguments import add_store_arguments
from stepwell.doctor.checks import LOCAL, Finding, check, throwaway
from stepwell_common.strict_json import strict_json
from stepwell_common.text import count, duration, listed, printable, suggest

_STOP_SECONDS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    parser.add_argument("places", nargs="*", metavar="PLACE", help="`local` or a region (default: all)")
    parser.add_argument("--accelerator", default="any", help="what to ask for, such as v5p-16 (default: any)")
    parser.add_argument(
        "--secret", action="append", default=[], metavar="NAME", help="a variable that steps need"
    )
    parser.add_argument("--timeout", type=float, default=1200, metavar="SECONDS", help="(default: 1200)")
    parser.add_argument(
        "--worker", nargs=2, help=argparse.SUPPRESS
    )  # A folder to use, and a file for findings.


def run(args: argparse.Namespace) -> int:
    settings = load_settings(store=args.store)
    known = [LOCAL, *settings.regions]
    places = list(dict.fromkeys(args.places or known))
    if unknown := next((place for place in places if place not in known), None):
        raise UsageError(f"There is no region {unknown!r} in stepwell.toml. {suggest(unknown, known)}")
    if not args.timeout > 0:
        raise UsageError(f"--timeout must be more than 0, not {args.timeout:g}.")
    Resources(accelerator=args.accelerator)
    if args.worker:
        with open(args.worker[1], "w", buffering=1) as file:
            for finding in check(
                throwaway(settings, places[0], args.worker[0]), args.accelerator, args.secret
            ):
                print(json.dumps(vars(finding)), file=file)
        return 0

    print(
        f"Checking {listed(places)}. A region may have to start a machine, which is billed.", file=sys.stderr
    )
    stores = map(local_path, [settings.store, *(region.store for region in settings.regions.values())])
    new_folders = [store for store in stores if store and not os.path.exists(store)]
    try:
        with ThreadPoolExecutor(len(places)) as pool:
            found = dict(zip(places, pool.map(lambda it: _examine(it, settings, args), places), strict=True))
    finally:
        for folder in new_folders:
            with contextlib.suppress(OSError):
                os.rmdir(folder)
    failures = sum(each.status == "failed" for findings in found.values() for each in findings)
    if args.json:
        checks = [{"place": place, **vars(each)} for place, findings in found.items() for each in findings]
        print(strict_json({"ok": not failures, "checks": checks}))
    else:
        for place, findings in found.items():
            print(printable("\n".join(["", place, *map(_line, findings)])))
        print(f"\n{count(failures, 'check')} failed." if failures else "\nNo check failed.")
    return int(bool(failures))


def _line(finding: Finding) -> str:
    start = f"  {finding.status:<8} {finding.check:<12} "
    return start + textwrap.indent(finding.detail, " " * len(start)).lstrip()


def _examine(place: str, settings: Settings, args: argparse.Namespace) -> list[Finding]:
    folder = f"doctor-{token_hex(8)}"
    with tempfile.NamedTemporaryFile() as report, tempfile.TemporaryFile() as output:

        def findings() -> list[Finding]:
            return [Finding(**json.loads(line)) for line in Path(report.name).read_bytes().splitlines()]

        def has_store() -> bool:
            return any(each.check == "store" and each.status == "ok" for each in findings())

        flags = [f"--store={settings.store}", f"--accelerator={args.accelerator}"]
        flags += [*(f"--secret={name}" for name in args.secret), "--worker", folder, report.name]
        command, problem = [sys.executable, "-P", "-m", "stepwell", "doctor", place, *flags], None
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as process:
            try:
                process.wait(args.timeout)
            except subprocess.TimeoutExpired:
                state = _waiting(throwaway(settings, place, folder).store) if has_store() else ""
                problem = (
                    f"It was not done in {duration(args.timeout)}. {state or 'The store has not answered.'} "
                    "Check the network and the region's quota, or raise --timeout."
                )
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_SECONDS)
                process.kill()
        if process.returncode and not problem:
            output.seek(0)
            problem = output.read()[-2000:].decode(errors="replace").strip()
        for store in {settings.store, getattr(settings.regions.get(place), "store", settings.store)}:
            if has_store() or local_path(store):  # A bucket that does not answer would hold this up.
                with contextlib.suppress(OSError):
                    remove_folder(store, folder)
        return findings() + ([Finding("job", "failed", problem)] if problem is not None else [])


def _waiting(store: str) -> str:
    unfinished = next((step for step in Store(store).steps() if step["state"] != "done"), None)
    return (
        "The step {name} is {state}: {detail}.".format(**unfinished) if unfinished else "No step has started."
    )
