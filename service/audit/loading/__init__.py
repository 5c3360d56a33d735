"""Models and samples from the files that people bring, and models back to files.

The names load on first use, so that `limits` can be imported without ONNX and ONNX Runtime.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from halfcheck.service.audit.loading.generate import generate_samples
    from halfcheck.service.audit.loading.model import LoadedModel, load_model, model_files
    from halfcheck.service.audit.loading.samples import load_samples
    from halfcheck.service.audit.loading.save import save_model

__all__ = ["LoadedModel", "generate_samples", "load_model", "load_samples", "model_files", "save_model"]

_MODULES = {
    "LoadedModel": "model",
    "generate_samples": "generate",
    "load_model": "model",
    "load_samples": "samples",
    "model_files": "model",
    "save_model": "save",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
