"""What a `command` runs inside the program's own Python, to follow libraries that know nothing of Stepwell.

`huggingface` and `lightning` have a callback for each trainer. `wandb` and `tensorboard` copy what is logged,
and `hydra` redirects an app's output. They talk to the worker through `channel`, and save in `snapshots`.

That Python may be as old as 3.8 and need not have Stepwell, so this package imports nothing else of it.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every program.
if TYPE_CHECKING:
    from typing import Any

DEBUG_VARIABLE = "_STEPWELL_DEBUG"  # Set by `--debug`, and taken by the first Python that starts.
FOLDER_VARIABLE = "_STEPWELL_HOOKS"  # A folder of this attempt's own, beside its output. It holds:
CONTROL_FILE = "control.json"  # what the worker wants of the trainer,
SELF_REPORTING_FILE = "self-reporting"  # a marker, if the program writes to $STEPWELL_METRICS itself,
RESUMED_FILE = "resumed"  # a marker, once a trainer has resumed from its snapshot,
NO_CHECKPOINTS_FILE = "no-checkpoints"  # and a marker, if a checkpoint could not be resumed safely.

# For each module of a library, the module here whose `patch` is given it once it is imported.
_HOOKS = {
    "hydra._internal.config_loader_impl": "hydra",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "tensorboardX.writer": "tensorboard",
    "torch.utils.tensorboard.writer": "tensorboard",
    "transformers.trainer": "huggingface",
    "wandb": "wandb",
}


class ImportHook:
    """A finder for `sys.meta_path` that patches each library as the program imports it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in _HOOKS else None
        if spec is None or spec.origin is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            try:
                hook = importlib.import_module(f"{__name__}.{_HOOKS[name]}")
                if hasattr(hook, "patch"):  # If not, the program is importing the hook for its callback.
                    hook.patch(module)
            except (ImportError, AttributeError) as error:
                print(f"Stepwell cannot follow this version of {name}: {error}", file=sys.stderr)

        spec.loader.exec_module = execute_and_patch
        return spec
