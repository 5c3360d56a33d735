"""Limits on an output's figures in the terms of its task, such as top-1 agreement."""

from collections.abc import Callable
from dataclasses import dataclass

from halfcheck.service.audit.report.tasks import OutputKind


@dataclass(frozen=True)
class Figure:
    field: str
    """Of `TaskFigures`."""
    kind: OutputKind
    title: str
    badness: Callable[[float], float] = lambda share: 1 - share
    """Grows as the figure gets worse, from 0 for a perfect one."""


FIGURES = {
    "min_top1_agreement": Figure("top1_agreement", "logits", "top-1 agreement"),
    "min_top5_agreement": Figure("top5_agreement", "logits", "top-5 agreement"),
    "max_kl_divergence": Figure("kl_divergence", "logits", "KL divergence", lambda nats: nats),
    "min_lowest_cosine": Figure("lowest_cosine", "embeddings", "lowest cosine"),
    "min_rank_agreement": Figure("rank_agreement", "scores", "rank agreement"),
    "min_matched_detections": Figure("matched_detections", "boxes", "matched detections"),
    "min_snr_db": Figure(
        "snr_db", "audio", "signal-to-noise", lambda decibels: 10 ** min(-decibels / 20, 300)
    ),
}
"""By the policy's key."""
