"""Running the coordinator on a cluster: the same command runs there, in a copy of the project."""

import dataclasses
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from executor.backends.ray.api import SUCCEEDED, Cluster, auth_token
from executor.backends.remote import package
from executor.backends.remote.regions import Unreachable
from executor.backends.remote.variables import named_variables, those_set
from executor.config.settings import HANDED_OVER, Settings
from executor.declare.arguments import plain
from executor.errors import StoreError, UsageError
from executor.identity.graph import Graph
from executor.identity.snapshot import in_project
from executor.store.drivers import live_drivers
from executor.store.ledger import Ledger
from executor.store.records import new_id
from executor.worker import provenance
from executor.worker.bundle import make_bundle

_FORWARDED_PREFIXES = ("WANDB_",)


def submit(settings: Settings, graph: Graph, ledger: Ledger, secrets: Iterable[str]) -> str:
    root, name = package.project_root(), str(settings.coordinator)
    files = list(filter(in_project, package.local_source_files(graph)))  # Libraries' data is there already.
    for path in [os.getcwd(), *files]:
        if not Path(path).is_relative_to(root):
            raise UsageError(
                f"A coordinator in {name} gets only the project {root}, which {path} is outside of. "
                "Run from within the project, and keep sources there or in a bucket."
            )
    code = package.make_package(root, make_bundle(graph), exclude=settings.token_files, include=files)
    is_command = Path(sys.argv[0]).suffix != ".py" or Path(sys.argv[0]).name == "__main__.py"
    args = [*(["-P", "-m", "stepwell"] if is_command else sys.argv[:1]), *sys.argv[1:]]
    argv = [word.replace(str(root), os.path.relpath(root)) for word in args if word != "--detach"]
    id, cluster = f"stepwell-coordinator-{new_id()}", Cluster(settings.regions[name])
    variables = those_set(named_variables(graph, settings.untracked))
    earlier = {driver.id for driver in live_drivers(ledger)}
    try:
        cluster.put_value(
            id,
            (
                os.path.relpath(os.getcwd(), root),
                argv,
                variables | _environment(settings, secrets),
            ),
        )
        cluster.submit(id, f"python -m {__name__} {id}", code)
        # Wait until it registers in the store, or a start-up error would be seen only in Ray's logs.
        while earlier.issuperset(driver.id for driver in live_drivers(ledger)):
            if (reason := cluster.exit_reason(id)) == SUCCEEDED:
                break
            if reason:
                raise Unreachable(reason)
            time.sleep(0.5)
    except Unreachable as error:
        raise StoreError(f"The coordinator could not be started in {name}: {error}.") from None
    return f"in {name}, as the Ray job {id}"


def _environment(settings: Settings, secrets: Iterable[str]) -> dict[str, str]:
    wanted = {*secrets, *(name for name in os.environ if name.startswith(_FORWARDED_PREFIXES))}
    environment, regions = {name: os.environ[name] for name in wanted if name in os.environ}, {}
    for number, (name, region) in enumerate(settings.regions.items()):
        variable = f"STEPWELL_REGION_{number}_TOKEN"
        environment[variable] = (auth_token(region) if region.ray else None) or ""
        regions[name] = dataclasses.replace(region, token_file=None, token_env=variable)
    settings = dataclasses.replace(settings, regions=regions, coordinator=None)
    return environment | {
        HANDED_OVER: json.dumps(plain(settings)),
        provenance.VARIABLE: json.dumps(provenance.of_launch()),
    }


def _run_on_cluster(id: str) -> None:
    import ray

    from executor.backends.ray.agent import take_value

    ray.init(log_to_driver=False)
    folder, argv, environment = take_value(id)
    (cwd := package.UNPACKED_PROJECT / folder).mkdir(parents=True, exist_ok=True)
    environment = os.environ | environment | {"PYTHONPATH": package.python_path()}
    # Not `exec`: Ray deletes the unpacked project once no job is connected.
    sys.exit(subprocess.run([sys.executable, *argv], cwd=cwd, env=environment).returncode)


if __name__ == "__main__":
    _run_on_cluster(sys.argv[1])
