"""Puts a Hydra app's default output folders in the step's output. Hydra's own, `outputs/`, is the store."""

from __future__ import annotations

import functools
import os
from typing import Any

_DATED = "${now:%Y-%m-%d}/${now:%H-%M-%S}"
_DEFAULTS = {"run": (f"outputs/{_DATED}", ""), "sweep": (f"multirun/{_DATED}", "/multirun")}


def patch(module: Any) -> None:
    from omegaconf import OmegaConf, read_write

    original = module.ConfigLoaderImpl.load_configuration

    @functools.wraps(original)
    def load_configuration(*arguments: Any, **options: Any) -> Any:
        config = original(*arguments, **options)
        for mode, (default, below) in _DEFAULTS.items():
            if OmegaConf.to_container(config.hydra[mode], resolve=False).get("dir") == default:
                with read_write(config.hydra[mode]) as section:
                    section.dir = os.environ["STEPWELL_OUT"] + below
        return config

    module.ConfigLoaderImpl.load_configuration = load_configuration
