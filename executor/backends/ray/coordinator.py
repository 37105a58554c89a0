"""Leaving the coordinator on a cluster: the same command is run there, in a copy of the project."""

import dataclasses
import json
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from executor.backends.ray.api import SUCCEEDED, Cluster, Unreachable, token_of
from executor.backends.ray.package import PROJECT, make_package, project_root
from executor.config.settings import HANDED_OVER, Settings
from executor.declare.arguments import plain
from executor.errors import StoreError, UsageError
from executor.identity.graph import Graph
from executor.identity.snapshot import in_project
from executor.store.drivers import live_drivers
from executor.store.files import local_path
from executor.store.ledger import Ledger
from executor.store.records import new_id
from executor.worker import provenance
from executor.worker.bundle import make_bundle

_FORWARDED_PREFIXES = ("WANDB_",)


def submit(settings: Settings, graph: Graph, ledger: Ledger, secrets: Iterable[str]) -> str:
    root, name = project_root(), str(settings.coordinator)
    sources = {source for node in graph.nodes.values() for source in node.sources if source.is_copied}
    files = [file for source in sources if local_path(source.url) for file in source.files]
    files = [file for file in files if in_project(file)]  # A library's own data is on the cluster already.
    for path in [os.getcwd(), *files]:
        if not Path(path).is_relative_to(root):
            raise UsageError(
                f"A coordinator in {name} gets only the project {root}, which {path} is outside of. "
                "Run from within the project, and keep sources there or in a bucket."
            )
    package = make_package(root, make_bundle(graph), without=settings.token_files, also=files)
    is_command = Path(sys.argv[0]).suffix != ".py" or Path(sys.argv[0]).name == "__main__.py"
    words = [*(["-P", "-m", "stepwell"] if is_command else sys.argv[:1]), *sys.argv[1:]]
    argv = [word.replace(str(root), os.path.relpath(root)) for word in words if word != "--detach"]
    id, cluster = f"stepwell-coordinator-{new_id()}", Cluster(settings.regions[name])
    earlier = {driver.id for driver in live_drivers(ledger)}
    try:
        cluster.put(
            f"{id}.zip",
            pickle.dumps((os.path.relpath(os.getcwd(), root), argv, _environment(settings, secrets))),
        )
        cluster.submit(id, f"python -m {__name__} {id}", package.name, package.data)
        # Until it shows up in the store, any error of its own would be lost in Ray's logs.
        while earlier.issuperset(driver.id for driver in live_drivers(ledger)):
            if (over := cluster.why_over(id)) == SUCCEEDED:
                break
            if over:
                raise Unreachable(over)
            time.sleep(0.5)
    except Unreachable as error:
        raise StoreError(f"The coordinator could not be left in {name}: {error}.") from None
    return f"in {name}, as the Ray job {id}"


def _environment(settings: Settings, secrets: Iterable[str]) -> dict[str, str]:
    wanted = {*secrets, *(name for name in os.environ if name.startswith(_FORWARDED_PREFIXES))}
    environment, regions = {name: os.environ[name] for name in wanted if name in os.environ}, {}
    for number, (name, region) in enumerate(settings.regions.items()):
        variable = f"STEPWELL_REGION_{number}_TOKEN"
        environment[variable] = token_of(region) or ""
        regions[name] = dataclasses.replace(region, token_file=None, token_env=variable)
    settings = dataclasses.replace(settings, regions=regions, coordinator=None)
    return environment | {
        HANDED_OVER: json.dumps(plain(settings)),
        provenance.HANDED_OVER: json.dumps(provenance.of_launch()),
    }


def _take_over(id: str) -> None:
    import ray

    from executor.backends.ray.agent import take_package

    ray.init(log_to_driver=False)
    folder, argv, environment = take_package(f"{id}.zip")
    here = Path(__file__).parents[3]
    (here / PROJECT / folder).mkdir(parents=True, exist_ok=True)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(here), os.environ.get("PYTHONPATH")]))
    # As a child, since Ray deletes the unpacked project once no job is connected.
    sys.exit(
        subprocess.run(
            [sys.executable, *argv], cwd=here / PROJECT / folder, env=os.environ | environment
        ).returncode
    )


if __name__ == "__main__":
    _take_over(sys.argv[1])
