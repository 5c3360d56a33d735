"""How far an output is from the reference, in the terms of what it is used for."""

from typing import Literal

from halfcheck.service.audit.report.base import Record
from halfcheck.service.audit.report.figures import count, number

OutputKind = Literal["logits", "embeddings", "scores", "boxes", "audio", "other"]


class TaskFigures(Record):
    """Over all samples and steps. A figure is null if it is not of this kind, or had nothing to measure."""

    output: str
    kind: OutputKind
    guessed: bool
    """The kind was guessed from the output's name, shape and values."""
    also_reads: list[str] = []
    """For boxes, the outputs that hold their scores and classes."""
    count: int
    """The rows, vectors, pairs of scores, confident detections or clips that the figures rest on."""
    top1_agreement: float | None = None
    """The share of rows whose best class is the reference's."""
    top5_agreement: float | None = None
    """The share of the reference's five best classes that are among the five best."""
    kl_divergence: float | None = None
    """From the reference's distribution, in nats. The mean over rows."""
    lowest_cosine: float | None = None
    """A vector that is not finite counts as -1."""
    rank_agreement: float | None = None
    """The share of pairs of scores that keep their order."""
    matched_detections: float | None = None
    """Of the confident detections on either side, the share that the other side has too."""
    snr_db: float | None = None
    """Of the worst clip."""

    @property
    def phrase(self) -> str:
        """Such as `lowest cosine 0.999998 over 12 vectors (embeddings, a guess)`."""
        figures = [
            f"{title} {show(value)}"
            for name, (title, show) in _SHOWN.items()
            if (value := getattr(self, name)) is not None
        ]
        unit = _UNITS[self.kind]
        measured = (
            f"{', '.join(figures)} over {count(self.count, unit)}" if figures else f"no {unit} to compare"
        )
        return f"{measured} ({self.kind}{', a guess' if self.guessed else ''})"


def _percent(share: float) -> str:
    """Only a whole is shown as 100%."""
    return "100%" if share == 1 else f"{min(100 * share, 99.9):.1f}%"


def _cosine(cosine: float) -> str:
    return "-1 (not finite, or reversed)" if cosine == -1 else f"{cosine:.6f}"


_SHOWN = {
    "top1_agreement": ("top-1 agreement", _percent),
    "top5_agreement": ("top-5 agreement", _percent),
    "kl_divergence": ("KL divergence", number),
    "lowest_cosine": ("lowest cosine", _cosine),
    "rank_agreement": ("rank agreement", _percent),
    "matched_detections": ("matched", _percent),
    "snr_db": ("signal-to-noise", lambda decibels: f"{decibels:.1f} dB"),
}
_UNITS = {
    "logits": "row",
    "embeddings": "vector",
    "scores": "pair",
    "boxes": "confident detection",
    "audio": "clip",
}
