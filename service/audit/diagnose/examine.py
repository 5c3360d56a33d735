"""Runs the original on the samples and on their variants, and gathers what it shows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from halfcheck.gpu.measure.paired import Measurement, PairedRun, run_paired
from halfcheck.gpu.measure.ranges import Ranges, Size, observe_ranges
from halfcheck.gpu.runtime import RunError
from halfcheck.gpu.simulation.program import Outputs, Program
from halfcheck.rewrites.bounds import Analysis
from halfcheck.rewrites.provenance import origin
from halfcheck.service.audit import thresholds
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.compare.comparison import Expectation, worst_of
from halfcheck.service.audit.compare.ties import rankings_of
from halfcheck.service.audit.diagnose.proofs import Scope, breaking_input
from halfcheck.service.audit.diagnose.trials import Fault, diagnose
from halfcheck.service.audit.errors import UnusableInputError
from halfcheck.service.audit.inputs.scenario import Scenario
from halfcheck.service.audit.inputs.variants import variants_of
from halfcheck.service.audit.models.original import Original
from halfcheck.service.audit.options import AuditSettings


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

    def holds(self, programs: Sequence[Program]) -> bool:
        return all(each.compare(program).passed for each in self.expectations for program in programs)


@dataclass(frozen=True)
class Diagnosis:
    original: Original
    scope: Scope
    bounds: Analysis
    """Of the reference."""
    planning: Examination
    """The first samples. The others are held out, for a repair to prove itself on."""
    samples: Examination
    variants: Examination = Examination()
    proof: Analysis | None = None
    """Of the original in half precision. None if a sample breaks it, which leaves nothing to prove."""


def examine_samples(
    original: Original,
    samples: Sequence[Scenario],
    judge: metrics.Judge,
    scope: Scope,
    settings: AuditSettings,
) -> Diagnosis:
    plans = settings.rewrites == "auto" and len(samples) > 1
    seen = len(samples) - (max(1, len(samples) // thresholds.HELD_OUT_EVERY) if plans else 0)
    planning = _examine(original, samples[:seen], judge, Examination())
    examined = _examine(original, samples[seen:], judge, planning)
    return Diagnosis(original, scope, scope.analyse(original.reference.model), planning, examined)


def stress(diagnosis: Diagnosis, settings: AuditSettings, *, holds: bool) -> Diagnosis:
    """Adds the variants. An original that `holds` on the samples is proved, or else searched."""
    original, scope = diagnosis.original, diagnosis.scope
    if not holds and settings.rewrites == "none":
        return diagnosis
    if holds:
        diagnosis = replace(diagnosis, proof=scope.analyse(original.converted.model))
    for alternatives in variants_of(diagnosis.samples.scenarios[0], scope.domain, settings.seed):
        for variant in alternatives:
            diagnosis = with_variant(diagnosis, variant)
            if variant not in diagnosis.variants.rejected:
                break
    program = original.converted.program
    if diagnosis.proof and diagnosis.proof.gaps and diagnosis.variants.holds(scope.programs(program)):
        return with_breaking_input(diagnosis, program) or diagnosis
    return diagnosis


def with_variant(diagnosis: Diagnosis, variant: Scenario) -> Diagnosis:
    original, known = diagnosis.original, diagnosis.variants
    try:
        outputs, seen = observe_ranges(original.reference, variant.feeds)
    except RunError as failure:
        return replace(diagnosis, variants=replace(known, rejected={**known.rejected, variant: failure}))
    expectation = _expect(original, variant, outputs, diagnosis.samples.expectations[0].judge)
    program, faults = original.converted.program, known.faults
    # One that fails on a sample would only show the same faults again, as would a second failing variant.
    if (
        diagnosis.proof
        and not any(fault.harmful for fault in faults)
        and not expectation.compare(program).passed
    ):
        measurement = expectation.measure(program, own_errors=True).measurement
        faults = diagnose(original.converted, expectation, measurement, faults)
    variants = Examination(
        (*known.expectations, expectation), faults, known.ranges.join(seen), rejected=known.rejected
    )
    return replace(diagnosis, variants=variants)


def with_breaking_input(diagnosis: Diagnosis, program: Program) -> Diagnosis | None:
    """With one more variant, on which `program` fails. None if the search finds none."""
    original, scope, first = diagnosis.original, diagnosis.scope, diagnosis.samples.expectations[0]
    programs = scope.programs(program)

    def fails(scenario: Scenario) -> bool:
        outputs = original.reference.attempt(scenario.feeds)
        if isinstance(outputs, RunError):
            return False
        return not worst_of(programs, _expect(original, scenario, outputs, first.judge)).passed

    found = breaking_input(programs[-1], first.scenario, scope, sum(diagnosis.samples.flops.values()), fails)
    return with_variant(diagnosis, found) if found else None


def _expect(original: Original, scenario: Scenario, outputs: Outputs, judge: metrics.Judge) -> Expectation:
    """`outputs` are the reference's."""
    return Expectation(scenario, outputs, judge, rankings_of(original.reference, scenario.feeds))


def _examine(
    original: Original, samples: Iterable[Scenario], judge: metrics.Judge, total: Examination
) -> Examination:
    """Adds the samples to `total`. Only the running totals outlive a sample, so memory stays flat."""
    for sample in samples:
        paired = _run_sample(original, sample)
        expectation = _expect(original, sample, paired.unrounded, judge)
        expectation.record(original.reference, paired.unrounded)
        expectation.record(original.converted.program, paired.rounded)
        total = Examination(
            (*total.expectations, expectation),
            diagnose(original.converted, expectation, paired.measurement, total.faults),
            total.ranges.join(_ranges(original, sample, paired.measurement)),
            total.measurement.join(paired.measurement),
        )
    return total


def _run_sample(original: Original, sample: Scenario) -> PairedRun:
    generated = sample.source == "generated"
    which = "generated inputs" if generated else f"'{sample.name}'"
    try:
        paired = run_paired(original.converted.program, sample.feeds, own_errors=True)
    except RunError as failure:
        advice = " Give real inputs, or set the sizes of dynamic dimensions." if generated else ""
        raise UnusableInputError(f"The model fails in fp32 on {which}. {failure}{advice}") from None
    for name, value in paired.unrounded.items() if original.arrived_in_fp32 else ():
        # An output of nothing but NaN would agree with any half-precision result, and prove nothing.
        array = metrics.as_array(value)
        if array.dtype.kind == "f" and array.size and np.isnan(array).all():
            raise UnusableInputError(
                f"Output '{name}' is all NaN in fp32 on {which}, so there is no reference."
            )
    return paired


def _ranges(original: Original, sample: Scenario, measurement: Measurement) -> Ranges:
    if original.reference.model is not original.upload or original.reference.schedule.has_control_flow:
        return observe_ranges(original.reference, sample.feeds)[1]
    # The paired run has seen every tensor: the Casts cover the inputs, and there is no loop body.
    measured = measurement.tensors.items()
    return Ranges.of(
        (original.names.tensor(v), Size(m.range.peak, m.typical, math.prod(m.shape))) for v, m in measured
    )
