"""Reads a recording at the model's sampling rate, and runs the model's feature extractor on it."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from halfcheck.service.audit.errors import CannotRunError, UnusableInputError
from halfcheck.service.audit.inputs.files.readers import Arrays
from halfcheck.service.audit.inputs.raw.preprocessor import Preprocessor, explained
from halfcheck.service.audit.models import limits
from halfcheck.service.audit.models.describe import fixed_size
from halfcheck.service.audit.models.extra import optional_module
from halfcheck.service.audit.models.files import shown
from halfcheck.service.audit.models.recognize import recognize

# For an extractor with no window of its own. Attention's memory grows with the square of this.
_PIECE_SECONDS = 30


def audio_arrays(file: Path, target: ir.Value, preprocessor: Preprocessor, notes: list[str]) -> list[Arrays]:
    """What the extractor gives for each piece, with the features under the name of the input `target`."""
    extractor = preprocessor.feature_extractor
    rate, main = getattr(extractor, "sampling_rate", 0), extractor.model_input_names[0]
    if not rate:
        raise UnusableInputError(f"{shown(file)} is audio, and the model's preprocessor is not for audio.")
    wave = _read(file, rate, notes)
    fixed = fixed_size(target, -1) if extractor.feature_size == 1 else None
    window = fixed or getattr(extractor, "n_samples", _PIECE_SECONDS * rate)
    options = {"padding": "max_length", "max_length": fixed} if fixed else {}
    # An extractor silently drops what lies past its window.
    pieces = np.array_split(wave, math.ceil(len(wave) / window))
    if len(pieces) > 1:
        notes.append(f"Split long audio into pieces of at most {window / rate:g} s.")
    with explained(f"The model's feature extractor fails on {shown(file)}"):
        results = [
            extractor(piece, sampling_rate=rate, return_tensors="np", return_attention_mask=True, **options)
            for piece in pieces
        ]
    return [
        {target.name or "" if key == main else key: array for key, array in each.items()} for each in results
    ]


def _read(file: Path, rate: int, notes: list[str]) -> Any:
    soundfile, soxr = (optional_module(name, "Audio") for name in ("soundfile", "soxr"))
    try:
        with file.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            _check_size(file, sound)
            channels, stored_rate = sound.read(dtype="float32", always_2d=True), sound.samplerate
    except soundfile.LibsndfileError as error:
        known = recognize(file)
        problem = known[0] if known else f"not audio that can be read: {error.error_string.rstrip('.')}"
        raise UnusableInputError(f"{shown(file)} is {problem}.") from None
    wave = channels.mean(axis=1)
    if channels.shape[1] > 1:
        notes.append("Mixed the audio's channels into one.")
    if stored_rate != rate:
        notes.append(f"Resampled audio from {stored_rate:,} Hz to {rate:,} Hz.")
        wave = soxr.resample(wave, stored_rate, rate)
    if not len(wave):
        raise UnusableInputError(f"{shown(file)} holds no sound.")
    return wave


def _check_size(file: Path, sound: Any) -> None:
    if (seconds := sound.frames / sound.samplerate) > limits.MAX_AUDIO_SECONDS:
        raise CannotRunError(
            f"{shown(file)} lasts {seconds:,.0f} s, and the limit is {limits.MAX_AUDIO_SECONDS:,} s."
        )
    if (values := sound.frames * sound.channels) > limits.MAX_AUDIO_VALUES:
        raise CannotRunError(
            f"{shown(file)} holds {values:,} values, and the limit is {limits.MAX_AUDIO_VALUES:,}."
        )
