"""Starts the observer in each Python that a step starts. This folder is on their PYTHONPATH."""

import importlib.machinery
import importlib.util
import json
import os
import sys

_HERE = os.path.dirname(__file__)


def _start_observer(config: str) -> None:
    name, path = "_stepwell_observer", os.path.join(os.path.dirname(_HERE), "observer", "__init__.py")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    observer = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(observer)
    fields = [tuple(field) if isinstance(field, list) else field for field in json.loads(config)]
    observer.start(observer.Config(*fields))


def _run_shadowed_sitecustomize() -> None:
    later = sys.path[sys.path.index(_HERE) + 1 :]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _run_shadowed_sitecustomize()
    if "_STEPWELL_OBSERVER" in os.environ and hasattr(sys, "addaudithook"):
        _start_observer(os.environ["_STEPWELL_OBSERVER"])
