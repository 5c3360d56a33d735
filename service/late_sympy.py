"""Imports onnx_ir without SymPy, which takes longer to load than a small model takes to run.

onnx_ir uses it only for arithmetic on symbolic sizes, which few audits need. It then loads as usual.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _Late:
    """Stands for one of SymPy's names until it is used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._real(), attribute)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._real()(*arguments, **keywords)

    def __instancecheck__(self, instance: object) -> bool:
        return "sympy" in sys.modules and isinstance(instance, self._real())

    def _real(self) -> Any:
        return getattr(import_module("sympy"), self._name)


class _LateSympy(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        loaded = sys.modules.get("sympy", self)
        return _Late(name) if loaded is self else getattr(loaded, name)


def import_onnx_ir() -> None:
    """For a process of our own, in which no other thread is importing."""
    if "sympy" not in sys.modules:
        sys.modules["sympy"] = _LateSympy("sympy")
        try:
            import_module("onnx_ir")
        finally:
            del sys.modules["sympy"]
