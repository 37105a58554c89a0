"""The `@step` decorator. Calling a step function runs nothing: it only returns a `Step`."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Protocol, overload

from executor.declare.arguments import default_of, is_built_in, is_hashed, normalise, type_hints
from executor.declare.context import Context
from executor.declare.estimates import EstimateFunction, Estimator
from executor.declare.resources import Resources
from executor.errors import UsageError
from executor.store.artifacts import Artifact

if TYPE_CHECKING:
    from executor.store.outputs import Output

_RUNTIME_ENV = ("pip", "uv", "conda", "image_uri", "py_executable")

type Incidental = Callable[[Mapping[str, Any]], Sequence[str]]
type CurveInputs = Callable[[Mapping[str, Any], str], Sequence[str]]
type VersionFor = Callable[[Mapping[str, Any]], str | None]


@dataclass(frozen=True)
class Options:
    """How a step is run. Options are never hashed."""

    name: str | None = None
    resources: Resources = field(default_factory=Resources)
    retries: int = 0
    timeout: float | None = None
    env: Mapping[str, Any] = field(default_factory=dict)
    secrets: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.name is not None and not (self.name.strip() and self.name.isprintable()):
            raise UsageError(f"{self.name!r} is not a valid step name: use one line of printable text.")
        if not isinstance(self.resources, Resources):
            raise UsageError(f"resources must be a Resources(...), not {self.resources!r}.")
        if not isinstance(self.retries, int) or self.retries < 0:
            raise UsageError(f"retries must be a whole number, 0 or more, not {self.retries!r}.")
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise UsageError(f"timeout must be a positive number of seconds, not {self.timeout!r}.")
        if not all(isinstance(text, str) for pair in self.variables.items() for text in pair):
            raise UsageError("env must map names to strings, as in {'OMP_NUM_THREADS': '1'}.")
        if isinstance(self.secrets, str | Mapping):
            raise UsageError("secrets must be a list of variable names, as in ['HF_TOKEN'].")

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables in `env`, which may also hold the fields of Ray's `runtime_env`."""
        named = {name: value for name, value in self.env.items() if name not in (*_RUNTIME_ENV, "env_vars")}
        return named | dict(self.env.get("env_vars", {}))

    @property
    def runtime_env(self) -> dict[str, Any]:
        return {name: value for name, value in self.env.items() if name in _RUNTIME_ENV}


_DEFAULT_OPTIONS = Options()


@dataclass(frozen=True, eq=False, repr=False)
class Step(Artifact):
    """One call of a step function. It has an `output` once `run` has finished it."""

    function: "StepFunction[...]"
    arguments: Mapping[str, Any]
    how: Options = _DEFAULT_OPTIONS
    output: "Output | None" = None

    def options(
        self,
        *,
        name: str | None = None,
        resources: Resources | None = None,
        retries: int | None = None,
        timeout: float | None = None,
        env: Mapping[str, Any] | None = None,
        secrets: Sequence[str] | None = None,
    ) -> "Step":
        """Return a copy with these run options. Its hash is the same."""
        given = {key: value for key, value in locals().items() if key != "self" and value is not None}
        return dataclasses.replace(self, how=dataclasses.replace(self.how, **given))

    @property
    def name(self) -> str:
        return self.how.name or self.function.__name__

    @property
    def hashed_arguments(self) -> dict[str, Any]:
        """The arguments, less those that a `setting` leaves out of the hash."""
        settings = self.function.settings
        return {
            name: value
            for name, value in self.arguments.items()
            if name not in settings or is_hashed(settings[name], value)
        }

    @property
    def finished(self) -> bool:
        return self.output is not None

    @property
    def hash(self) -> str:
        return self._finished().hash

    @property
    def path(self) -> Path:
        return self._finished().path

    def fetch(self, is_wanted: Callable[[str], bool]) -> Path:
        return self._finished().fetch(is_wanted)

    @property
    def url(self) -> str:
        return self._finished().url

    @property
    def result(self) -> Any:
        return self._finished().result

    def _finished(self) -> "Output":
        if self.output is None:
            raise not_run(self.name)
        return self.output

    def __repr__(self) -> str:
        return f"<Step {self.name}>"


class NotRun(UsageError):
    """Raised on reading the output of a step that has not finished."""


def not_run(name: str) -> NotRun:
    return NotRun(
        f"The step {name!r} has no output here. Pass it as an argument to the step that reads it, "
        "or read it from what run() returns."
    )


class StepFunction[**P]:
    """A function decorated with `@step`."""

    __name__: str
    __qualname__: str
    settings: Mapping[str, dataclasses.Field[Any]] = {}  # The parameters whose default is a `setting`.

    def __init__(
        self,
        body: Callable[Concatenate[Context, P], Any],
        version: str | None = None,
        describe: Callable[[Any], str] | None = None,
        estimate: EstimateFunction | None = None,
        version_for: VersionFor | None = None,
        warm: bool | str = False,
        notes: Sequence[str] = (),
        incidental: Incidental | None = None,
        curve_inputs: CurveInputs | None = None,
        warnings: Callable[[Any], Sequence[str]] | None = None,
    ) -> None:
        if not hasattr(body, "__name__"):
            raise UsageError(f"@step takes a function, not {body!r}. Pass anything else as an argument.")
        functools.update_wrapper(self, body)
        parameters = list(inspect.signature(body).parameters.values())
        if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
            raise UsageError(f"A step takes its context first: write def {self.__name__}(ctx, ...).")
        if inspect.iscoroutinefunction(body) or inspect.isgeneratorfunction(body):
            raise UsageError(f"The step {self.__name__} must be a plain function, without async or yield.")
        if version_for and version is None:
            raise UsageError(f"The step {self.__name__} has version_for=, so it needs a version= too.")
        if not isinstance(warm, bool | str):
            raise UsageError(f"warm must be True, False or the name of a group of steps, not {warm!r}.")
        self.body = body
        self.warm = f"{self.__module__}.{self.__qualname__}" if warm is True else warm or None
        self.version = None if version is None else str(version)
        self.version_for = version_for
        self.describe, self.warnings = describe, warnings
        self.incidental, self.curve_inputs = incidental, curve_inputs
        self.notes = (notes,) if isinstance(notes, str) else tuple(notes)
        self.settings = {p.name: p.default for p in parameters if isinstance(p.default, dataclasses.Field)}
        self.signature = inspect.Signature(
            [
                p.replace(default=default_of(p.default)) if p.name in self.settings else p
                for p in parameters[1:]
            ]
        )
        names = self.signature.parameters
        self.estimate = None if estimate is None else Estimator(estimate, self.__name__, names)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Step:
        try:
            call = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self.signature.parameters) or "no arguments"
            raise UsageError(f"{self.__name__}(): {error}. After ctx, it takes {names}.") from None
        call.apply_defaults()
        arguments = {
            name: normalise(value, self._hints.get(name, Any), f"{self.__name__}({name})", is_built_in(self))
            for name, value in call.arguments.items()
        }
        return Step(self, arguments)

    def execute(self, ctx: Context, arguments: Mapping[str, Any]) -> Any:
        call = inspect.BoundArguments(self.signature, dict(arguments))
        return self.body(ctx, *call.args, **call.kwargs)

    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        hints = type_hints(inspect.unwrap(self.body))
        for name, parameter in self.signature.parameters.items():
            if name in hints and parameter.kind is parameter.VAR_POSITIONAL:
                hints[name] = tuple[hints[name], ...]  # type: ignore[valid-type]
            elif name in hints and parameter.kind is parameter.VAR_KEYWORD:
                hints[name] = dict[str, hints[name]]  # type: ignore[valid-type]
        return hints

    def __reduce__(self) -> str | tuple[Any, ...]:
        module = sys.modules.get(self.__module__)
        if self.__module__ != "__main__" and getattr(module, self.__qualname__, None) is self:
            return self.__qualname__
        return _unpickle_step_function, (self.body, self.version, self.signature, self.warm)


def _unpickle_step_function(
    body: Any, version: str | None, signature: inspect.Signature, warm: str | None
) -> StepFunction[...]:
    """Rebuild a script's step function in a worker. Every attempt does this, so it skips `__init__`."""
    function = object.__new__(StepFunction)
    functools.update_wrapper(function, body)
    vars(function).update(body=body, version=version, signature=signature, warm=warm)
    vars(function).update(describe=None, warnings=None, estimate=None, version_for=None)
    return function


class _Decorator(Protocol):
    def __call__[**P](self, body: Callable[Concatenate[Context, P], Any], /) -> StepFunction[P]: ...


@overload
def step[**P](body: Callable[Concatenate[Context, P], Any], /) -> StepFunction[P]: ...
@overload
def step(
    *,
    version: str | None = None,
    describe: Callable[[Any], str] | None = None,
    estimate: EstimateFunction | None = None,
    version_for: VersionFor | None = None,
    warm: bool | str = False,
    notes: Sequence[str] = (),
    incidental: Incidental | None = None,
    curve_inputs: CurveInputs | None = None,
    warnings: Callable[[Any], Sequence[str]] | None = None,
) -> _Decorator: ...
def step(body: Any = None, /, **declared: Any) -> Any:
    """Turn a function into a step function.

    `version` is hashed in place of the function's code. `describe` formats the step's result for the end
    of a run. `estimate` predicts runtime and memory from `hardware` and any of the step's arguments.
    `version_for` is given a call's arguments, and returns a version for that call, or None for `version`.
    Each attempt starts in a clean process, unless `warm` lets calls share one: those of this function if it
    is True, or those of every function with the same string.
    `notes` names keys of the result that only say where it came from: early cutoff does not compare them.
    `incidental` is given a call's arguments, and names those in which `ctx.earlier` may differ from it.
    `curve_inputs` is given them and a metric, and names those of `incidental` on which its curve depends.
    `warnings` turns the step's result into short lines, which every launch that uses it prints at its end.
    """
    return functools.partial(StepFunction, **declared) if body is None else StepFunction(body, **declared)
