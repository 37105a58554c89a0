"""The errors that Stepwell raises on purpose. Each message names the cause and the fix."""

import shlex
import sys
from importlib.util import find_spec


class UsageError(Exception):
    """A wrong call or file. It is shown without a traceback."""


class CannotRun(UsageError):
    """A step's arguments rule it out. From its estimate, this refuses the launch before anything starts."""


class StoreError(Exception):
    """The store cannot be reached or written, or has lost something that it recorded."""


class NoAccess(StoreError, PermissionError):
    """A file or folder in the store belongs to another user."""

    def __init__(self, error: OSError, store: str) -> None:
        folder = shlex.quote(store)
        super().__init__(
            f"You have no access to {error.filename}. To share this store, have its owner run "
            f"`chgrp -R GROUP {folder} && chmod -R g+rwX {folder}`. Or choose another with --store."
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return StoreError, (str(self),)


class RunFailed(Exception):
    """`run` could not finish every step."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows. The message holds the step's own traceback, and ours would bury it."""
        return [f"RunFailed: {self}"]


def require(extra: str, *modules: str) -> None:
    """Give the install command for `extra` unless all of `modules` are installed. Imports none of them."""
    for module in modules:
        if find_spec(module) is None:
            raise UsageError(f"{module} is not installed. To add stepwell[{extra}], run: {_install(extra)}")


def _install(extra: str) -> str:
    """It names the extra's libraries, since a registry's `stepwell` would be a stranger's package."""
    from importlib import metadata

    python = shlex.quote(sys.executable)
    install = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    try:
        requirements = [line.partition(";") for line in metadata.requires("stepwell") or ()]
    except metadata.PackageNotFoundError:  # As on a cluster, where Stepwell arrives with the launch.
        requirements = []
    if libraries := [library.strip() for library, _, marker in requirements if f"'{extra}'" in marker]:
        return f"{install} {shlex.join(libraries)}"
    return f"{install} '.[{extra}]'  # in a checkout of Stepwell"
