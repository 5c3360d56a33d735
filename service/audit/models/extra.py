"""The packages of the `preprocess` extra, which are imported only when they are needed."""

import importlib
from typing import Any

from halfcheck.service.audit.errors import CannotRunError


def optional_module(name: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise CannotRunError(
            f"{needed_for} needs an extra: run `pip install 'halfcheck[preprocess]'`."
        ) from None
