"""Judges a run of many steps a stretch at a time, so that early steps cannot hide a late error."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from halfcheck.gpu.formats import Array
from halfcheck.gpu.interpreter.recording import steps_in
from halfcheck.gpu.interpreter.steps import Decoding, Stepping
from halfcheck.service.audit import thresholds
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.report.runs import OutputMetrics
from halfcheck.service.audit.report.steps import Divergence, StepError, StepsResult

_STRETCH_UP_TO_VALUES = 2**18


def assess_steps(
    judge: metrics.Judge,
    stepping: Stepping,
    reference: Mapping[str, Any],
    outputs: Mapping[str, Any] | Exception,
) -> tuple[list[OutputMetrics], StepsResult]:
    """Each output's worst figures over the steps, and how the error moves."""
    count, decoding = stepping.count, stepping.decoding
    if isinstance(outputs, Exception):
        return judge.assess(reference, outputs), StepsResult(count=count, errors=[], decodes=bool(decoding))
    span = math.ceil(count / thresholds.STEP_POINTS)
    series = {name: _Series(name, judge, span, count) for name in reference}
    points: dict[int, StepError] = {}
    divergence = None
    for step, (expected, given) in enumerate(zip(steps_in(reference), steps_in(outputs), strict=True)):
        if decoding and not divergence:
            divergence = _divergence(decoding, expected, given, step)
        for name, value in expected.items():
            # A cache comes with the last step only, and holds the errors of all.
            charted = series[name].started or step == 0 or not points
            for stretch in series[name].add(step, value, given.get(name)):
                for point in range(stretch.first // span, stretch.last // span + 1) if charted else ():
                    points[point] = _joined(
                        points.get(point), min((point + 1) * span, count), stretch.figures
                    )
    errors = [points[point] for point in sorted(points)]
    result = StepsResult(count=count, errors=errors, decodes=bool(decoding), divergence=divergence)
    return [each.worst() for each in series.values()], result


def error_grows(results: Iterable[StepsResult | None]) -> bool:
    """Whether the error is still rising at the end of the longest of these runs."""
    longest = max(filter(None, results), key=lambda result: result.count, default=None)
    errors = [point.error for point in longest.errors] if longest else []
    quarter = max(1, len(errors) // 4)
    early, late = (sum(part) / quarter for part in (errors[quarter : 2 * quarter], errors[-quarter:]))
    return (
        late > thresholds.GROWING_ERROR * early and late > thresholds.GROWING_FROM_ERROR and len(errors) > 2
    )


def _joined(point: StepError | None, step: int, figures: OutputMetrics) -> StepError:
    error, passed = (point.error, point.passed) if point else (0.0, True)
    return StepError(step=step, error=max(error, figures.relative_l2), passed=passed and figures.passed)


@dataclass(frozen=True)
class _Stretch:
    first: int
    last: int
    figures: OutputMetrics


class _Series:
    """One output, gathered until there is enough of it to judge."""

    def __init__(self, name: str, judge: metrics.Judge, span: int, count: int) -> None:
        self.started = False
        self._name, self._judge, self._span, self._count = name, judge, span, count
        self._pending: list[tuple[Any, Any]] = []
        self._worst: list[OutputMetrics] = []
        self._agreement: list[float] = []
        self._loudest: list[tuple[Any, Any]] = []
        self._peak = 0.0

    def add(self, step: int, expected: Any, given: Any) -> Iterator[_Stretch]:
        self.started = True
        joinable = _same_shape(expected, given) and expected.size > 0
        if self._pending and not (joinable and _same_shape(expected, self._pending[0][0])):
            yield self._judged(step - 1)
        self._pending.append((expected, given))
        size, left = expected.size if joinable else _STRETCH_UP_TO_VALUES, self._count - 1 - step
        enough = min(len(self._pending), left) * size >= thresholds.LEAST_VALUES_JUDGED
        full = len(self._pending) * size >= _STRETCH_UP_TO_VALUES
        if not left or full or (enough and (step + 1) % self._span == 0):
            yield self._judged(step)

    def worst(self) -> OutputMetrics:
        agreement = sum(self._agreement) / len(self._agreement) if self._agreement else None
        return self._worst[0].model_copy(update={"top1_agreement": agreement})

    def _judged(self, last: int) -> _Stretch:
        pairs, self._pending = self._pending, []
        figures, peak = self._assess(pairs), max(_peak(expected) for expected, _ in pairs)
        if peak >= self._peak and _same_shape(*pairs[0]):
            self._loudest, self._peak = pairs, peak
        elif peak < thresholds.ROW_FLOOR * self._peak and _same_shape(*pairs[0], self._loudest[0][0]):
            # A signal that has died away has no digits left to keep. It counts as quiet rows in a batch do.
            figures = figures if figures.passed else self._assess(self._loudest + pairs)
        if figures.mismatches is None and _same_shape(*pairs[0]):
            shape = list(pairs[0][0].shape)
            figures = figures.model_copy(update={"shape": shape, "reference_shape": shape})
        self._worst = metrics.worst([self._worst, [figures]]) if self._worst else [figures]
        self._agreement += [] if figures.top1_agreement is None else [figures.top1_agreement]
        return _Stretch(last - len(pairs) + 1, last, figures)

    def _assess(self, pairs: list[tuple[Any, Any]]) -> OutputMetrics:
        expected, given = pairs[0] if len(pairs) == 1 else map(_as_batch, zip(*pairs, strict=True))
        return self._judge.assess({self._name: expected}, {self._name: given})[0]


def _same_shape(*values: Any) -> bool:
    return all(isinstance(value, np.ndarray) and value.shape == values[0].shape for value in values)


def _as_batch(steps: tuple[Array, ...]) -> Array:
    return np.concatenate(steps) if steps[0].ndim > 1 else np.stack(steps).reshape(len(steps), -1)


def _peak(values: Any) -> float:
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
        return 0.0
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def _divergence(
    decoding: Decoding, expected: Mapping[str, Any], given: Mapping[str, Any], step: int
) -> Divergence | None:
    if not _same_shape(expected[decoding.logits], given.get(decoding.logits)):
        return Divergence(step=step + 1, row=0, margin=math.inf)
    scores = decoding.scores(expected, step)
    picks = decoding.scores(given, step).argmax(-1)
    for row in np.flatnonzero(picks != scores.argmax(-1)):
        if decoding.tokens is not None and np.isin(decoding.tokens[:step, row], decoding.ends).any():
            continue  # Nobody reads on after the end of a text.
        margin = float(scores[row].max()) - float(scores[row, picks[row]])
        return Divergence(step=step + 1, row=int(row), margin=margin)
    return None
