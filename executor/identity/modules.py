"""One module of the user's project: its source, and the statements that bind each name."""

import ast
import marshal
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import Any, TypeGuard

from executor.errors import UsageError
from executor.identity import syntax
from executor.identity.syntax import Import

_PYC_HEADER_BYTES = 16
_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


@dataclass(eq=False)
class Module:
    """A project module. `namespace` is its globals, if this process has loaded it.

    A module that is not `importable` (a script or notebook) is sent to workers as pickled objects.
    """

    name: str
    path: str | None = None
    source: bytes = b""
    folders: list[str] = field(default_factory=list)  # A package's search path for submodules.
    namespace: dict[str, Any] | None = None
    importable: bool = True

    @property
    def is_python(self) -> bool:
        return self.path is not None and not self.path.endswith((".so", ".pyd", ".pyc"))

    @property
    def package(self) -> str:
        if self.namespace is not None and self.namespace.get("__package__"):
            return self.namespace["__package__"]
        return self.name if self.folders else self.name.rpartition(".")[0]

    @cached_property
    def tree(self) -> ast.Module:
        try:
            return ast.parse(self.source if self.is_python else b"", self.path or self.name)
        except SyntaxError as error:
            raise UsageError(f"{self.path}, line {error.lineno}: {error.msg}.") from None

    @cached_property
    def code(self) -> CodeType:
        return compile(self.source, self.path or self.name, "exec", dont_inherit=True)

    @cached_property
    def statements(self) -> list[ast.stmt]:
        """The statements that run on import, so not those under `if __name__ == "__main__"`."""
        return [part for node in self.tree.body for part in (node.orelse if _is_main_guard(node) else [node])]

    @cached_property
    def bindings(self) -> dict[str, list[ast.stmt]]:
        """The statements that bind each global, other than plain imports."""
        found = defaultdict(list)
        for statement in self.statements_as_a_script():
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                for name in set(self._bound_by(statement)):
                    found[name].append(statement)
        return dict(found)

    @cached_property
    def imports(self) -> dict[str, list[Import]]:
        found = defaultdict(list)
        for statement in self.statements_as_a_script():
            for node in syntax.at_import_time(statement):
                for name, origin in syntax.imports(node, self.package):
                    found[name].append(origin)
        return dict(found)

    @cached_property
    def names_on_import(self) -> list[str]:
        on_import = set(self.statements)
        script_only = {name for name, statements in self.bindings.items() if on_import.isdisjoint(statements)}
        return sorted({*self.bindings, *self.imports} - {"*"} - script_only)

    def imported_names(self) -> Iterator[str]:
        """Every dotted name that an import anywhere in the module could load."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            for _, origin in syntax.imports(node, self.package):
                yield origin.module
                if origin.attribute:
                    yield f"{origin.module}.{origin.attribute}"

    @cached_property
    def stale_bytecode(self) -> Path | None:
        """The .pyc that this process loaded the module from, if it no longer matches the source."""
        cached = (self.namespace or {}).get("__cached__")
        if not (cached and self.path and self.is_python):
            return None
        try:
            if Path(self.path).stat().st_ctime_ns < Path(cached).stat().st_mtime_ns:
                return None
            loaded = marshal.loads(Path(cached).read_bytes()[_PYC_HEADER_BYTES:])
            return None if loaded == self.code else Path(cached)
        except (OSError, EOFError, ValueError, SyntaxError):
            return None

    def statements_as_a_script(self) -> Iterator[ast.stmt]:
        for node in self.tree.body:
            yield from (node.body + node.orelse if _is_main_guard(node) else [node])

    def _bound_by(self, statement: ast.stmt) -> Iterator[str]:
        for node in syntax.at_import_time(statement):
            if isinstance(node, syntax.Definition):
                yield node.name
            elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                yield node.id
            yield from (name for name, _ in syntax.imports(node, self.package))


def _is_main_guard(node: ast.stmt) -> TypeGuard[ast.If]:
    return isinstance(node, ast.If) and ast.unparse(node.test) in _MAIN_GUARDS
