"""Measures what a rule would do at each of its sites: the site alone, in fp16, on its real fp32 inputs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from halfcheck.gpu.formats import FP16
from halfcheck.gpu.simulation.program import Simulator
from halfcheck.rewrites.rule import Proposal
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.inputs.scenario import Sample
from halfcheck.service.audit.subject import Subject

# A site inside a loop is measured on its first trips only; the whole model is verified later anyway.
_MOST_TRIPS = 8
# An additive mask below this leaves nothing of a score after the softmax.
_MASKED = -1000.0


@dataclass(frozen=True)
class SiteError:
    """The worse of the relative L2 error and the worst row's share of its wider allowance."""

    before: float
    after: float


class _AllMeasuredError(Exception):
    """Ends the run early: nothing after the last site is needed."""


def measure_sites(
    subject: Subject, model: ir.Model, proposals: Sequence[Proposal], samples: Sequence[Sample]
) -> dict[Proposal, SiteError]:
    """Sites that no sample reaches are left out."""
    if not proposals:
        return {}
    sites = [_Site(subject, proposal) for proposal in proposals]
    by_node = defaultdict(list)
    for site in sites:
        for node in site.proposal.nodes:
            by_node[node].append(site)
    order = {node: position for position, node in enumerate(model.graph)}
    last = max((p.root for p in proposals), key=lambda root: order.get(root, math.inf))

    def observe(node: ir.Node, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        for site in by_node.get(node, ()):
            site.observe(node, inputs, outputs)
        if node is last and node in order:
            raise _AllMeasuredError

    simulator = subject.simulator_of(model)
    for sample in samples:
        for site in sites:
            site.trips = 0
        with suppress(_AllMeasuredError):
            simulator.reference(sample.feeds, observe)
    return {site.proposal: site.error for site in sites if site.error}


class _Site:
    def __init__(self, subject: Subject, proposal: Proposal) -> None:
        self.proposal = proposal
        self.error: SiteError | None = None
        self.trips = 0
        self._standard = subject.standard
        self._feeds: dict[str, Any] = {}
        self._versions = [
            subject.simulator_of(subject.convert(version, ports=False))
            for version in (proposal.before(), proposal.after())
        ]

    def observe(self, node: ir.Node, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        given = zip(node.inputs, inputs, strict=True)
        self._feeds |= {value.name or "": array for value, array in given if value in self.proposal.inputs}
        if node is not self.proposal.root:
            return
        if self.trips < _MOST_TRIPS:
            self.trips += 1
            before, after = (self._error(version, outputs[0]) for version in self._versions)
            earlier = self.error or SiteError(0.0, 0.0)
            self.error = SiteError(max(before, earlier.before), max(after, earlier.after))
        # Values from outside a loop are read again on each trip, so nothing needs to be held.
        self._feeds = {}

    def _error(self, version: Simulator, expected: Any) -> float:
        outputs = version.attempt(self._feeds)
        if isinstance(outputs, Exception):
            return math.inf
        (result,) = outputs.values()
        if expected.dtype.kind == "f" and not self.proposal.rule.exact and result.shape == expected.shape:
            # Any finite value far enough below the scores masks as well as a huge one does.
            masked = (expected < -FP16.largest) & (result < _MASKED) & np.isfinite(result)
            expected, result = np.where(masked, 0, expected), np.where(masked, 0, result)
        (figures,) = self._standard.compare({"": expected}, {"": result})
        return max(figures.relative_l2, (figures.worst_row or 0) / metrics.WORST_ROW_FACTOR)
