"""From a studied model to a verified file, and what a report says of it."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from halfcheck.gpu.measure.paired import Measurement, run_twin
from halfcheck.gpu.weights import narrow_quickly
from halfcheck.rewrites.provenance import origin
from halfcheck.rewrites.rule import Rule
from halfcheck.rewrites.structure.walk import names
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.devices import Targets
from halfcheck.service.audit.diagnose.risks import loses_epsilon
from halfcheck.service.audit.diagnose.suspects import Evidence
from halfcheck.service.audit.diagnose.trials import Fault
from halfcheck.service.audit.errors import CannotRunError
from halfcheck.service.audit.models.files import data_file
from halfcheck.service.audit.models.save import save_model
from halfcheck.service.audit.repair import shares
from halfcheck.service.audit.repair.changes import Changes
from halfcheck.service.audit.repair.planner import Brief, Candidate
from halfcheck.service.audit.repair.rules import apply_named
from halfcheck.service.audit.repair.search import Search
from halfcheck.service.audit.repair.verify import device_check, verify_file
from halfcheck.service.audit.report.findings import Finding
from halfcheck.service.audit.report.repair import FixedModel
from halfcheck.service.audit.report.runs import OutputMetrics, Run
from halfcheck.service.audit.runs import cpu_run, decides, simulated_run
from halfcheck.service.audit.study import Observation, Study, judge_of


@dataclass(frozen=True)
class Fix:
    candidate: Candidate
    summary: FixedModel
    runs: list[Run]
    measurement: Measurement


class Fixer:
    def __init__(
        self, study: Study, targets: Targets, output: Path | None, stage: Callable[[str], None]
    ) -> None:
        self.device_findings: list[Finding] = []
        self.notes: list[str] = []
        self._study = study
        self._subject = study.subject
        self._targets = targets
        self._output = output
        self._stage = stage

    def with_rules(self, rules: Sequence[Rule]) -> Fix:
        """Exactly these rules and the plain conversion. The file is written whether or not it holds."""
        subject = self._subject
        if not rules:
            return self._verify(self._unchanged())
        rewritten = apply_named(subject, rules, [o.sample for o in self._study.observations[:1]])
        wide = rewritten.model
        half = subject.convert(
            wide, names(n for n in wide.graph.all_nodes() if origin(n) in subject.stored_in_fp32)
        )
        return self._verify(Candidate(wide, half, rewritten.changes, {}), keep_unverified=True)

    def planned(self, faults: Sequence[Fault], *, original_holds: bool) -> Fix:
        """`faults` are those of the samples that are not held out."""
        study = self._study
        fix = self._verify(self._search(faults))
        held_out = [observation for observation in study.observations if observation.held_out]
        if held_out and not fix.summary.verified:
            for observation in held_out:
                study.admit(observation)
            self.notes.append(
                "A plan that left some samples out did not hold, so the final plan used them all."
            )
            fix = self._verify(self._search(study.investigation.faults))
        if original_holds and not fix.summary.verified:
            return self._verify(self._unchanged())
        return fix

    def _unchanged(self) -> Candidate:
        return Candidate(self._subject.wide, self._subject.plain, Changes(), {})

    def _search(self, faults: Sequence[Fault]) -> Candidate:
        study, subject = self._study, self._subject
        evidence = Evidence(subject.simulator, study.measurement)
        guards = [origin(node) for node in subject.plain.graph.all_nodes() if loses_epsilon(node, evidence)]
        brief = Brief(
            study.visible_to_plan(), study.survey, [*faults, *study.stress_investigation.faults], guards
        )
        seen = [observation for observation in study.observations if not observation.held_out]
        return Search(subject, brief, seen, self._targets, self.device_findings).best()

    def _verify(self, candidate: Candidate, *, keep_unverified: bool = False) -> Fix:
        self._stage("Verifying the fixed model")
        subject, observations = self._subject, self._study.observations
        samples, judge = [o.sample for o in observations], judge_of(subject, observations)
        _declare_ranks(candidate.half, observations[0])
        measurement, in_fp32 = self._measure(candidate)
        widened = [subject.widened(sample) for sample in samples]
        device_runs = self._targets.runs("rewritten", "fp32", candidate.wide, widened, judge)
        device_runs += self._targets.runs("rewritten", "fp16", candidate.half, samples, judge)
        with self._scratch_file() as path:
            narrow_quickly(candidate.half)
            save_model(candidate.half, path)
            files = [file for file in (data_file(path), path) if file.exists()]
            size = sum(file.stat().st_size for file in files)
            verification = verify_file(path, size, subject, observations)
            checks = verification.checks + [device_check(run) for run in device_runs if decides(run)]
            verified = all(check.passed for check in checks)
            written = self._output is not None and (verified or keep_unverified)
            if self._output is not None and written:
                for file in files:
                    shutil.move(file, self._output.with_name(file.name))
        matmuls = shares.matmuls(candidate.half)
        summary = FixedModel(
            verified=verified,
            written=written,
            checks=checks,
            error=metrics.largest_error(verification.outputs),
            fp16_flop_share=shares.fp16_flop_share(candidate.half, observations),
            fp16_weight_share=shares.fp16_weight_share(candidate.half),
            matmul_count=len(matmuls),
            fp16_matmul_count=sum(map(shares.in_fp16, matmuls)),
            fp32_nodes=shares.fp32_nodes(candidate.half),
            size_bytes=size,
        )
        runs = [
            cpu_run("rewritten", candidate.wide, subject, in_fp32),
            simulated_run("rewritten", subject, verification.outputs),
        ]
        return Fix(candidate, summary, runs + device_runs, measurement)

    def _measure(self, candidate: Candidate) -> tuple[Measurement, list[OutputMetrics]]:
        """Every tensor of the candidate, and how its outputs fare in fp32."""
        subject, measurement, results = self._subject, Measurement(), []
        simulator = subject.simulator_of(candidate.half)
        for observation in self._study.observations:
            twin = run_twin(simulator, observation.sample.feeds, own_errors=False)
            measurement.absorb(twin.measurement)
            results.append(subject.standard.compare(observation.reference, twin.reference))
        return measurement, metrics.worst(results)

    @contextmanager
    def _scratch_file(self) -> Iterator[Path]:
        """Beside the output, so that a file already there is replaced in one step, and only at the end."""
        output = self._output
        try:
            if output is not None:
                output.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".halfcheck-", dir=output and output.parent) as folder:
                yield Path(folder, output.name if output else "fixed.onnx")
        except OSError as failure:
            raise CannotRunError(f"Cannot write the fixed model: {failure.strerror}.") from failure


def _declare_ranks(model: ir.Model, observation: Observation) -> None:
    """The checker wants a shape on every input and output, though ONNX Runtime does without."""
    seen = observation.sample.feeds | observation.reference
    for port in (*model.graph.inputs, *model.graph.outputs):
        if port.shape is None and isinstance(array := seen.get(port.name or ""), np.ndarray):
            port.shape = ir.Shape([None] * array.ndim)
