"""From a diagnosis to a verified file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from halfcheck.rewrites.provenance import origin
from halfcheck.rewrites.structure import walk
from halfcheck.service.audit.devices.selection import Targets
from halfcheck.service.audit.diagnose.examine import Diagnosis, Examination
from halfcheck.service.audit.inputs.scenario import Scenario
from halfcheck.service.audit.options import AuditOptions, Progress, named_rules
from halfcheck.service.audit.repair import files
from halfcheck.service.audit.repair.build import Candidate
from halfcheck.service.audit.repair.plan import Plan
from halfcheck.service.audit.repair.planner import Problem
from halfcheck.service.audit.repair.rules import apply_named
from halfcheck.service.audit.repair.search import search
from halfcheck.service.audit.repair.verify import Verification, verify
from halfcheck.service.audit.report.findings import Finding


@dataclass(frozen=True)
class Fix:
    candidate: Candidate
    verification: Verification
    written: bool
    held_out: Sequence[Scenario]
    """The samples that its plan never saw."""
    device_findings: tuple[Finding, ...] = ()
    """What the devices get wrong, in the original or in a candidate."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Repair:
    diagnosis: Diagnosis
    targets: Targets
    options: AuditOptions
    progress: Progress

    def run(self, device_findings: tuple[Finding, ...], *, original_holds: bool) -> Fix:
        rewrites, diagnosis = self.options.rewrites, self.diagnosis
        unchanged = Candidate(Plan(), diagnosis.original.converted)
        if rewrites != "auto":
            candidate = unchanged if rewrites == "none" else self._with_rules(rewrites)
            return replace(self._deliver(candidate, ()), device_findings=device_findings)
        fix = self._planned(diagnosis.planning, device_findings)
        if fix.held_out and not fix.verification.passed:
            note = "A plan that left some samples out did not hold, so the final plan used them all."
            fix = replace(self._planned(diagnosis.samples, fix.device_findings), notes=(note,))
        if original_holds and not fix.verification.passed:
            return replace(self._deliver(unchanged, ()), notes=fix.notes)
        return fix

    def _with_rules(self, rules: list[str]) -> Candidate:
        """Exactly these rules, and then the plain conversion."""
        original, sample = self.diagnosis.original.converted, self.diagnosis.samples.scenarios[0]
        plan, model = apply_named(original, named_rules(rules), sample)
        kept = walk.names(node for node in model.graph.all_nodes() if origin(node) in original.kept_fp32)
        return Candidate(plan, original.converter.convert(model, kept))

    def _planned(self, seen: Examination, device_findings: tuple[Finding, ...]) -> Fix:
        diagnosis, variants = self.diagnosis, self.diagnosis.variants
        problem = Problem(
            diagnosis.original.converted,
            seen.expectations,
            variants.expectations,
            [*seen.faults, *variants.faults],
            seen.ranges.join(variants.ranges),
            seen.flops,
        )
        found = search(problem, self.targets.required, device_findings)
        held_out = diagnosis.samples.scenarios[len(seen.expectations) :]
        return replace(self._deliver(found.candidate, held_out), device_findings=found.device_findings)

    def _deliver(self, candidate: Candidate, held_out: Sequence[Scenario]) -> Fix:
        """A model of named rules is written whether or not it holds."""
        self.progress("Verifying the fixed model", 0.72)
        output, samples = self.options.fixed, self.diagnosis.samples
        with files.draft_of(candidate.converted.model, output, samples.expectations[0]) as draft:
            verification = verify(draft, candidate.converted, self.diagnosis, held_out, self.targets)
            wanted = verification.passed or isinstance(self.options.rewrites, list)
            if output and wanted:
                files.publish(draft, output)
        return Fix(candidate, verification, bool(output and wanted), held_out)
