"""Decides what a call or an assignment does to a library's state, and which steps that can affect.

A call whose result is thrown away either configures its library or acts on the world outside. So it counts as
configuring, unless it is known to print, save or start something. The standard library is listed instead.
"""

import re
import sys
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

from stepwell_common.variables import is_placement_variable, is_secret_variable

ENVIRONMENT = "os.environ"
GENERATORS = ("random", "numpy", "torch")  # The libraries with a global random generator.

_OUTPUT = re.compile(
    r"(^|_)(p?print|echo|display|show|plot|log|debug|info|warn|warning|error|exception|critical|success"
    r"|save\w*|dump|write|export|to|upload|download|push|send|post|put|get|delete|remove|unlink|rm|copy|touch"
    r"|mkdir|makedirs|init|initialize|login|connect|start|run|launch|serve|finish|close|flush|shutdown|exit"
    r"|assert\w*|check|require|sleep|wait|dotenv|dataset|pretrained|repo|cache)(_|$)"
)
_SETTER = re.compile(
    r"(^|_)(set\w*|seed|use|enable|disable|register\w*|add|patch|apply|install|config\w*|update|append|insert)"
    r"(_|$)",
    re.IGNORECASE,
)
_SETTER_WITH_A_RESULT = re.compile(r"(manual_)?seed(_everything)?|set_\w+|seterr|register\w*")
_STANDARD = re.compile(
    r"random\.(seed|setstate)|(decimal|locale|mimetypes|codecs|copyreg|sqlite3)\.(\w+\.)*(set|add|register).*"
    r"|copyreg\.pickle|csv\.(field_size_limit|register_dialect)|time\.tzset|unittest\.mock\.patch.*"
    r"|(multiprocessing|asyncio)\.set_\w+"
)
# These change what is shown, or a limit that only raises an error.
_STANDARD_UNHASHED = re.compile(
    r"warnings\.(filterwarnings|simplefilter)|logging\.(\w+\.)?(basicConfig|dictConfig|setLevel|disable)"
    r"|sys\.(setrecursionlimit|set_int_max_str_digits)|socket\.setdefaulttimeout"
)
_NEVER = ("executor.", "stepwell.", "sys.", "logging.", "warnings.")
_FRONT_ENDS = {"matplotlib", "seaborn", "plotly", "altair", "rich", "loguru", "wandb", "mlflow", "IPython"}
_PRESENTATION = re.compile(r"logg(ing|er)|log_?level|verbos|progress|print|display|^WANDB_", re.IGNORECASE)
_ENVIRONMENT_SETTER = re.compile(r"os\.environ\.(update|setdefault|pop|clear)")
_DRAW = re.compile(r"(numpy\.)?random\.(?!seed|[gs]et_?state|default_rng)[a-z_]+|torch\.rand\w*")


class Kind(Enum):
    """Which steps a change counts for."""

    SETTING = auto()  # Those that use any installed library, since libraries use each other.
    LOCAL = auto()  # Those that use this library: it is about presentation, or not known to be a setting.
    DRAW = auto()  # Those that draw from the same seeded generator, without seeding it themselves.
    UNHASHED = auto()  # None, but workers repeat it.


@dataclass(frozen=True)
class LibraryChange:
    name: str  # As in "jax.config.update".
    kind: Kind
    option: str = ""  # The variable or option that it sets, where the source spells it out.

    @property
    def seeded(self) -> Collection[str]:
        """The generators that it seeds. Another library's `set_seed` is taken to seed them all."""
        if not re.search(r"seed[^.]*$|set_?state$", self.name):
            return ()
        return [scope] if (scope := library_scope(self.name)) in GENERATORS else GENERATORS

    def is_used_by(self, names: Collection[str]) -> bool:
        """Whether code that uses these dotted names uses the changed library itself."""
        scope = library_scope(self.name)
        used = [name for name in names if library_scope(name) == scope]
        if self.kind is Kind.DRAW:
            return any(map(is_draw, used)) and not any("seed" in name for name in used)
        return self.kind is not Kind.UNHASHED and (bool(used) or scope == "builtins")

    def may_affect(self, names: Collection[str]) -> bool:
        """Whether it can reach code that uses these dotted names by way of another library."""
        scopes = set(map(library_scope, names))
        if self.kind is not Kind.SETTING:
            return False
        if self.name.startswith(ENVIRONMENT) and ("subprocess" in scopes or self.option == "TZ"):
            return True
        return any(map(_is_installed, scopes)) or not scopes.isdisjoint(self.seeded)

    def is_about(self, libraries: Collection[str]) -> bool:
        """Whether it sets an option of one of these libraries, by a call or by a variable such as JAX_*."""
        owner = self.option.partition("_")[0].lower() if self.name.startswith(ENVIRONMENT) else None
        is_setting = self.kind is Kind.SETTING and not is_placement_variable(self.option.upper())
        return is_setting and (owner or library_scope(self.name)) in libraries


def library_scope(name: str) -> str:
    """The library state that a dotted name is assumed to depend on: its top-level package, or os.environ."""
    if name.startswith((ENVIRONMENT, "os.getenv")):
        return ENVIRONMENT
    return "matplotlib" if name.startswith("seaborn") else name.partition(".")[0]


def never_counts(variable: str, value: str | None = None) -> bool:
    return is_placement_variable(variable) or is_secret_variable(variable, value)


def is_draw(name: str) -> bool:
    return bool(_DRAW.fullmatch(name))


def is_output(function: str) -> bool:
    """Whether a function or method of this name acts on the world outside, and configures nothing."""
    return bool(_OUTPUT.search(function)) and not _SETTER.match(function)


def of_assignment(name: str, option: str) -> LibraryChange | None:
    """The change that assigning to an attribute or item of `name` makes."""
    if name.startswith(_NEVER) and name != "sys.modules":
        return None
    return None if name.startswith(ENVIRONMENT) and never_counts(option) else _setting(name, option)


def of_call(name: str, option: str, result_is_used: bool) -> LibraryChange | None:
    """The change that calling `name` makes."""
    package, function = name.partition(".")[0], name.rpartition(".")[2]
    if _ENVIRONMENT_SETTER.fullmatch(name):
        return of_assignment(name, option)
    if _STANDARD_UNHASHED.fullmatch(name):
        return LibraryChange(name, Kind.UNHASHED)
    if name.startswith(_NEVER) or (result_is_used and not _SETTER_WITH_A_RESULT.fullmatch(function)):
        return None
    if package in sys.stdlib_module_names:
        return _setting(name, option) if _STANDARD.fullmatch(name) else None
    if is_output(function) or is_draw(name):
        return None
    if _SETTER.search(function) or function == "rc":
        return _setting(name, option)
    return None if package in _FRONT_ENDS else LibraryChange(name, Kind.LOCAL, option)


def _setting(name: str, option: str) -> LibraryChange:
    is_local = library_scope(name) in _FRONT_ENDS or any(map(_PRESENTATION.search, (name, option)))
    return LibraryChange(name, Kind.LOCAL if is_local else Kind.SETTING, option)


def _is_installed(scope: str) -> bool:
    return scope not in (ENVIRONMENT, "executor") and scope not in sys.stdlib_module_names
