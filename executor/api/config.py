"""Build an experiment's configs from overrides, and compare them, exactly as a script's `main` does."""

from executor.config.overrides import Exact, OverrideError, override, parse_assignments, parse_value, untyped
from executor.declare.arguments import plain
from executor.external.metrics_file import ITERATIONS_VARIABLE
from executor.identity.graph import map_steps, steps_in
from executor.identity.snapshot import in_project, restart_if_stale
from executor.store.digests import canonical, digest
