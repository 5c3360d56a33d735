"""Gathers the user's samples from files, folders and zip archives."""

import re
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import onnx_ir as ir

from halfcheck.service.audit.errors import UnusableInputError
from halfcheck.service.audit.inputs.fitting import fit, is_positional
from halfcheck.service.audit.inputs.readers import (
    NAMED_FORMATS,
    TENSOR_FORMATS,
    Arrays,
    read_samples,
    read_tensor,
    unsupported,
)
from halfcheck.service.audit.inputs.scenario import Scenario
from halfcheck.service.audit.models.describe import required_inputs
from halfcheck.service.audit.models.files import files_in, listing, printable, reading, shown, unpacked
from halfcheck.service.audit.models.protos import UniqueNames

_NUMBERED_INPUT = re.compile(r"input_(\d+)")
_RESULTS = re.compile(r"(outputs?|expected|labels?)(_\d+)?")


@dataclass(frozen=True)
class _Source:
    file: Path
    name: str
    """Its path below the folder that was given, or its own name."""
    found: bool
    """It lay in a folder, among files that need not be samples."""


def load_samples(paths: Iterable[str | PathLike[str]], model: ir.Model) -> tuple[list[Scenario], list[str]]:
    """The samples in `paths`, in order and in the model's declared types, and notes on what was adjusted."""
    given = [Path(path) for path in paths]
    gatherer = _Gatherer(model)
    with ExitStack() as archives:
        for path in given:
            with reading(path):
                if path.is_dir():
                    gatherer.add_folder(path, path)
                elif path.suffix.lower() == ".zip":
                    gatherer.add_folder(archives.enter_context(unpacked(path)), path)
                elif len(given) > 1 and gatherer.is_result(path):
                    gatherer.skipped.append(path.name)
                else:
                    gatherer.add(_Source(path, path.name, found=False))
    if given and not gatherer.samples:
        raise UnusableInputError(f"The files {listing(gatherer.skipped)} are named like outputs, not inputs.")
    notes: list[str] = []
    if gatherer.skipped:
        notes.append(f"Skipped {listing(gatherer.skipped)}: no input of the model is in there.")
    names = UniqueNames(())
    samples = []
    for name, arrays in gatherer.samples:
        name = names.claim(printable(name))
        samples.append(Scenario(name, fit(arrays, name, model, notes)))
    return samples, list(dict.fromkeys(notes))


class _Gatherer:
    def __init__(self, model: ir.Model) -> None:
        self.samples: list[tuple[str, Arrays]] = []
        self.skipped: list[str] = []
        self._inputs = {value.name or "": value for value in model.graph.inputs}
        self._required = [value.name or "" for value in required_inputs(model)]
        # For each folder, the sample that its files of one tensor each are filling.
        self._filling: dict[Path, Arrays] = {}

    def is_result(self, file: Path) -> bool:
        """Test data keeps the expected outputs beside the inputs, and they may well fit an input."""
        is_tensor = file.suffix.lower() in TENSOR_FORMATS
        return is_tensor and file.stem not in self._inputs and bool(_RESULTS.fullmatch(file.stem))

    def add_folder(self, folder: Path, given: Path) -> None:
        count, skipped = len(self.samples), len(self.skipped)
        for file in files_in(folder):
            if file.suffix.lower() in (*NAMED_FORMATS, *TENSOR_FORMATS) and not self.is_result(file):
                self.add(_Source(file, file.relative_to(folder).as_posix(), found=True))
        if len(self.samples) == count:
            others = listing(self.skipped[skipped:]) or "no .npz, .npy, .pb, .safetensors or .json file"
            raise UnusableInputError(
                f"{shown(given)} holds no sample of the inputs {listing(self._required)}: it has {others}."
            )

    def add(self, source: _Source) -> None:
        suffix = source.file.suffix.lower()
        if suffix in TENSOR_FORMATS:
            self._add_tensor(source)
        elif suffix in NAMED_FORMATS:
            self._add_named(source)
        else:
            raise unsupported(source.file)

    def _add_named(self, source: _Source) -> None:
        samples = read_samples(source.file)
        if source.found and not any(self._feeds_model(arrays, source) for arrays in samples):
            self.skipped.append(source.name)
        elif not samples:
            raise UnusableInputError(f"{shown(source.file)} holds no samples.")
        elif len(samples) == 1:
            self.samples.append((source.name, samples[0]))
        else:
            self.samples += [(f"{source.name} #{number}", arrays) for number, arrays in enumerate(samples, 1)]

    def _feeds_model(self, arrays: Arrays, source: _Source) -> bool:
        unnamed = is_positional(arrays) and not _RESULTS.fullmatch(source.file.stem)
        return unnamed or not self._inputs.keys().isdisjoint(arrays)

    def _add_tensor(self, source: _Source) -> None:
        stem = source.file.stem
        guess = self._input_for(stem)
        name, content = read_tensor(source.file, self._inputs[guess].type if guess else None)
        name = name if name in self._inputs else guess
        if not name:
            if source.found:
                self.skipped.append(source.name)
                return
            raise UnusableInputError(
                f"{shown(source.file)} holds one array, and the model expects {listing(self._required)}: "
                "name each file after its input, or put them all in one .npz file."
            )
        sample = self._filling.get(source.file.parent)
        if sample is None or name in sample:
            sample = self._filling[source.file.parent] = {}
            folder = source.name.rpartition("/")[0]
            self.samples.append((folder if folder and len(self._required) > 1 else source.name, sample))
        sample[name] = content

    def _input_for(self, stem: str) -> str:
        """The input that a file of this name holds, or an empty string."""
        if stem in self._inputs:
            return stem
        if len(self._required) == 1:
            return self._required[0]
        numbered = _NUMBERED_INPUT.fullmatch(stem)
        return self._required[int(numbered[1])] if numbered and int(numbered[1]) < len(self._required) else ""
