"""Runs the original on the samples and on their variants, and gathers what it shows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from halfcheck.gpu.measure.paired import Measurement, PairedRun, run_paired
from halfcheck.gpu.measure.ranges import Ranges, Size, observe_ranges
from halfcheck.gpu.runtime import RunError
from halfcheck.rewrites.provenance import origin
from halfcheck.service.audit import thresholds
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.compare.comparison import Expectation
from halfcheck.service.audit.diagnose.trials import Fault, diagnose
from halfcheck.service.audit.errors import UnusableInputError
from halfcheck.service.audit.inputs.scenario import Scenario
from halfcheck.service.audit.inputs.variants import variants_of
from halfcheck.service.audit.models.original import Original
from halfcheck.service.audit.options import AuditSettings, Progress


@dataclass(frozen=True)
class Examination:
    """The original on some scenarios."""

    expectations: tuple[Expectation, ...] = ()
    faults: tuple[Fault, ...] = ()
    ranges: Ranges = field(default_factory=Ranges)
    measurement: Measurement = field(default_factory=Measurement)
    """Empty for variants, which are measured only to explain a failure."""
    rejected: Mapping[Scenario, RunError] = field(default_factory=dict)
    """The variants that the model does not take in fp32 either."""

    @property
    def scenarios(self) -> list[Scenario]:
        return [expectation.scenario for expectation in self.expectations]

    @property
    def flops(self) -> dict[str, int]:
        return {origin(node): n for node, n in self.measurement.flops.items() if node.op_type != "Cast"}


@dataclass(frozen=True)
class Diagnosis:
    original: Original
    planning: Examination
    """The first samples. The others are held out, for a repair to prove itself on."""
    samples: Examination
    variants: Examination


def examine_all(
    original: Original,
    samples: Sequence[Scenario],
    judge: metrics.Judge,
    settings: AuditSettings,
    progress: Progress,
) -> Diagnosis:
    progress("Measuring every tensor", 0.08)
    plans = settings.rewrites == "auto" and settings.precision == "fp16" and len(samples) > 1
    seen = len(samples) - (max(1, len(samples) // thresholds.HELD_OUT_EVERY) if plans else 0)
    planning = _examine(original, samples[:seen], judge, Examination())
    examined = _examine(original, samples[seen:], judge, planning)
    progress("Stressing with variants", 0.35)
    return Diagnosis(original, planning, examined, _stress(original, examined, settings.seed))


def _examine(
    original: Original, samples: Iterable[Scenario], judge: metrics.Judge, total: Examination
) -> Examination:
    """Adds the samples to `total`. Only the running totals outlive a sample, so memory stays flat."""
    for sample in samples:
        paired = _run_sample(original, sample)
        expectation = Expectation(sample, paired.unrounded, judge)
        expectation.record(original.reference, paired.unrounded)
        expectation.record(original.converted.program, paired.rounded)
        total = Examination(
            (*total.expectations, expectation),
            diagnose(original.converted, expectation, paired.measurement, total.faults),
            total.ranges.join(_ranges(original, sample, paired.measurement)),
            total.measurement.join(paired.measurement),
        )
    return total


def _stress(original: Original, samples: Examination, seed: int) -> Examination:
    first, program = samples.expectations[0], original.converted.program
    # A model that already fails on a sample would only show the same faults again.
    sound = all(expectation.compare(program).passed for expectation in samples.expectations)
    expectations, ranges, rejected = [], Ranges(), {}
    faults: tuple[Fault, ...] = ()
    for variant in variants_of(first.scenario, original.upload, seed):
        try:
            outputs, seen = observe_ranges(original.reference, variant.feeds)
        except RunError as failure:
            rejected[variant] = failure
            continue
        expectations.append(expectation := Expectation(variant, outputs, first.judge))
        ranges = ranges.join(seen)
        if sound and not expectation.compare(program).passed:
            measurement = expectation.measure(program, own_errors=True).measurement
            faults = diagnose(original.converted, expectation, measurement, faults)
    return Examination(tuple(expectations), faults, ranges, rejected=rejected)


def _run_sample(original: Original, sample: Scenario) -> PairedRun:
    generated = sample.source == "generated"
    which = "generated inputs" if generated else f"'{sample.name}'"
    try:
        paired = run_paired(original.converted.program, sample.feeds, own_errors=True)
    except RunError as failure:
        advice = " Give real inputs, or set the sizes of dynamic dimensions." if generated else ""
        raise UnusableInputError(f"The model fails in fp32 on {which}. {failure}{advice}") from None
    for name, value in paired.unrounded.items():
        # An output of nothing but NaN would agree with any half-precision result, and prove nothing.
        array = metrics.as_array(value)
        if array.dtype.kind == "f" and array.size and np.isnan(array).all():
            raise UnusableInputError(
                f"Output '{name}' is all NaN in fp32 on {which}, so there is no reference."
            )
    return paired


def _ranges(original: Original, sample: Scenario, measurement: Measurement) -> Ranges:
    if not original.arrived_in_fp32 or original.reference.schedule.has_control_flow:
        return observe_ranges(original.reference, sample.feeds)[1]
    # The paired run has seen every tensor: the Casts cover the inputs, and there is no loop body.
    measured = measurement.tensors.items()
    return Ranges.of((original.names.tensor(v), Size(m.range.peak, m.typical)) for v, m in measured)
