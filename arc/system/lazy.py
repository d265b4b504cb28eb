"""Imports that wait for their first use.

A weight format, a store or a drafter is one module, and is asked for its size long before torch is wanted.
"""

import ast
import inspect
import sys
from typing import Any


def import_on_use(module: str) -> None:
    """Makes each name that `module` imports under `if TYPE_CHECKING:` import itself when first used.

    To use one is to call it or to read an attribute. It cannot be a base class, nor go to `isinstance`.
    """
    names = vars(sys.modules[module])
    for block in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(block, ast.If) and ast.unparse(block.test) == "TYPE_CHECKING":
            for statement in block.body:
                assert isinstance(statement, ast.Import | ast.ImportFrom)
                for alias in statement.names:
                    name = alias.asname or alias.name
                    names[name] = _Deferred(names, name, ast.unparse(statement))


class _Deferred:
    """Stands in for one name, until running its import statement replaces it."""

    def __init__(self, names: dict[str, Any], name: str, statement: str) -> None:
        self._names, self._name, self._statement = names, name, statement

    def _load(self) -> Any:
        exec(self._statement, self._names)
        return self._names[self._name]

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._load(), attribute)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._load()(*args, **kwargs)
