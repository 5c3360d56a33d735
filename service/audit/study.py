"""Runs the original on the samples and their variants, and gathers what the report and the repair need."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from halfcheck.gpu.measure.paired import Measurement, run_twin
from halfcheck.gpu.measure.ranges import Size, Survey
from halfcheck.gpu.runtime import RunError
from halfcheck.gpu.simulation.program import Outputs
from halfcheck.rewrites.provenance import origin
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.diagnose.trials import Investigation
from halfcheck.service.audit.errors import UnusableInputError
from halfcheck.service.audit.inputs.scenario import Sample
from halfcheck.service.audit.inputs.variants import Variant, variants_of
from halfcheck.service.audit.report.runs import OutputMetrics
from halfcheck.service.audit.subject import Subject


@dataclass(eq=False)
class Observation:
    """The original on one sample."""

    sample: Sample
    reference: Outputs
    outputs: list[OutputMetrics]
    """Of the simulated half-precision run."""
    flops: dict[str, int]
    held_out: bool = False


def judge_of(subject: Subject, observations: Sequence[Observation]) -> metrics.Judge:
    return subject.standard.judge([observation.reference for observation in observations])


class Study:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.observations: list[Observation] = []
        self.variants: list[tuple[Variant, Observation | RunError]] = []
        self.measurement = Measurement()
        self.investigation = Investigation(subject)
        self.stress_investigation = Investigation(subject)
        """Faults that only a variant shows."""
        self.survey = Survey()
        """Of the fp32 graph, over the variants and the samples that are not held out."""
        self._wide = subject.simulator_of(subject.wide)

    def observe(self, sample: Sample, *, held_out: bool) -> None:
        subject = self.subject
        try:
            twin = run_twin(subject.simulator, sample.feeds, own_errors=True)
        except RunError as failure:
            if sample.generated:
                advice = "Give real inputs, or set the sizes of dynamic dimensions."
                raise UnusableInputError(
                    f"The model fails in fp32 on generated inputs. {failure} {advice}"
                ) from None
            raise UnusableInputError(f"The model fails in fp32 on '{sample.name}'. {failure}") from None
        _require_numbers(sample, twin.reference)
        flops = {
            origin(node): amount for node, amount in twin.measurement.flops.items() if node.op_type != "Cast"
        }
        outputs = subject.standard.compare(twin.reference, twin.half)
        observation = Observation(sample, twin.reference, outputs, flops, held_out)
        self.observations.append(observation)
        self.measurement.absorb(twin.measurement)
        self.investigation.examine(sample, twin)
        if held_out:
            return
        if not subject.arrived_in_fp32 or len(subject.simulator.program.steps) > 1:
            self.admit(observation)
            return
        # The twin has seen all that a survey would: the Casts cover the inputs, and there is no loop body.
        for value, measure in twin.measurement.tensors.items():
            self.survey.record(subject.tensor_name(value), Size(measure.range.peak, measure.typical))

    def admit(self, observation: Observation) -> None:
        """Let the plan see a sample."""
        observation.held_out = False
        self._wide.reference(observation.sample.feeds, self.survey)

    def stress(self) -> None:
        subject = self.subject
        sound = all(metrics.passed(observation.outputs) for observation in self.observations)
        for variant in variants_of(self.observations[0].sample, subject.upload, subject.seed):
            sample = variant.sample
            try:
                reference = self._wide.reference(sample.feeds, self.survey)
            except RunError as failure:
                self.variants.append((variant, failure))
                continue
            outputs = subject.standard.compare(reference, subject.simulator.attempt(sample.feeds))
            self.variants.append((variant, Observation(sample, reference, outputs, {})))
            # A model that already fails on the sample would only show the same faults again.
            if sound and not metrics.passed(outputs):
                self.stress_investigation.examine(
                    sample, run_twin(subject.simulator, sample.feeds, own_errors=True)
                )

    def visible_to_plan(self) -> list[Observation]:
        variants = [result for _, result in self.variants if isinstance(result, Observation)]
        return [o for o in self.observations + variants if not o.held_out]


def _require_numbers(sample: Sample, reference: Outputs) -> None:
    """An output of nothing but NaN would agree with any half-precision result, and prove nothing."""
    for name, value in reference.items():
        array = metrics.as_array(value)
        if array.dtype.kind == "f" and array.size and np.isnan(array).all():
            which = "generated inputs" if sample.generated else f"'{sample.name}'"
            raise UnusableInputError(
                f"Output '{name}' is all NaN in fp32 on {which}, so there is no reference."
            )
