"""The devices of one audit, as the engine sees them."""

from typing import Any, Literal, Self

import onnx_ir as ir

from halfcheck.gpu.placement.sizes import Sizes
from halfcheck.gpu.providers import PROVIDERS
from halfcheck.gpu.providers.base import DeviceError, machine_may_have_gpu
from halfcheck.rewrites.provenance import origin
from halfcheck.service.audit.compare.metrics import Judge, make_run, passed
from halfcheck.service.audit.devices.faults import find_faults
from halfcheck.service.audit.devices.integers import integer_findings
from halfcheck.service.audit.devices.placement import placement_records, places_by_origin
from halfcheck.service.audit.devices.target import MeasuredTarget, Outcome, Precision, PredictedTarget, Target
from halfcheck.service.audit.errors import CannotRunError
from halfcheck.service.audit.inputs.scenario import Sample
from halfcheck.service.audit.options import AuditSettings
from halfcheck.service.audit.report.base import GraphName
from halfcheck.service.audit.report.findings import Finding
from halfcheck.service.audit.report.runs import Run


class Targets:
    """Holds child processes, so use it in a `with` block. An fp16 model must not change once passed."""

    def __init__(self, targets: list[Target], outlook: Target | None = None) -> None:
        """`outlook` only adds its placement to a report. Nothing has to hold on it."""
        self._targets = targets
        self._outlook = outlook
        self._op_types: dict[str, str] = {}
        self._fp16_runs: dict[Target, tuple[ir.Model, list[Sample], Outcome]] = {}

    @classmethod
    def select(cls, settings: AuditSettings) -> Self:
        """Raises `CannotRunError` for a named device that cannot load."""
        targets = _start(settings)
        running = {target.provider.name for target in targets}
        predicted = [name for name in dict.fromkeys(settings.predict) if name not in running]
        targets += [PredictedTarget(PROVIDERS[name], settings.seed) for name in predicted]
        wants_outlook = "cuda" not in {*running, *predicted} and set(settings.devices) - {"none"}
        return cls(targets, PredictedTarget(PROVIDERS["cuda"], settings.seed) if wants_outlook else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for target in self._targets:
            target.close()

    def __bool__(self) -> bool:
        return bool(self._targets)

    def runs(
        self,
        graph: GraphName,
        precision: Literal["fp32", "fp16"],
        model: ir.Model,
        samples: list[Sample],
        judge: Judge,
    ) -> list[Run]:
        """Call it for the original first: that is where the user's op types are learned."""
        outcomes: list[tuple[Target, Precision, Outcome]] = []
        feeds = [sample.feeds for sample in samples]
        for target in self._targets:
            if precision == "fp16":
                outcomes.append((target, precision, self._run_fp16(target, model, samples)))
                continue
            outcomes.append((target, precision, target.run(model, feeds, precision, placed=True)))
            if target.provider.has_tf32 and target.evidence == "measured":
                outcomes.append((target, "tf32", target.run(model, feeds, "tf32", placed=True)))
        if self._outlook and precision == "fp16":
            outcomes.append((self._outlook, precision, self._outlook.run(model, [], precision, placed=True)))
        if not outcomes:
            return []
        if graph == "original":
            own = (node for node in model.graph.all_nodes() if node.name == origin(node))
            self._op_types.update((origin(node), node.op_type) for node in own)
        sizes = Sizes(model, feeds[0])
        return [self._record(graph, model, sizes, judge, *outcome) for outcome in outcomes]

    def fallbacks(self, model: ir.Model, sample: Sample) -> set[str]:
        """The user's nodes that some target leaves on the CPU unintentionally."""
        layouts = [target.run(model, [], "fp16", placed=True).layout for target in self._targets]
        return {
            name
            for layout in filter(None, layouts)
            for name, (_, place) in places_by_origin(model, layout).items()
            if place.fallback == "unintended"
        }

    def faults(self, model: ir.Model, samples: list[Sample], judge: Judge) -> list[Finding]:
        """Why an fp16 graph that holds in the plain simulation fails on a target. Empty if it does not."""
        findings = []
        for target in self._targets:
            outcome = self._run_fp16(target, model, samples)
            if outcome.outputs and not passed(judge(outcome.outputs)):
                findings += find_faults(target, model, [sample.feeds for sample in samples], outcome, judge)
        return findings

    def integer_findings(self, model: ir.Model) -> list[Finding]:
        """Where a device that runs here computes one of the model's integer ops wrongly at its boundaries."""
        measured = (target for target in self._targets if target.evidence == "measured")
        return [finding for target in measured for finding in integer_findings(target, model)]

    def _run_fp16(self, target: Target, model: ir.Model, samples: list[Sample]) -> Outcome:
        """`runs` and `faults` usually ask for the same run, one after the other."""
        last = self._fp16_runs.get(target)
        if not last or last[0] is not model or list(map(id, last[1])) != list(map(id, samples)):
            outcome = target.run(model, [sample.feeds for sample in samples], "fp16", placed=True)
            last = self._fp16_runs[target] = (model, list(samples), outcome)
        return last[2]

    def _record(
        self,
        graph: GraphName,
        model: ir.Model,
        sizes: Sizes,
        judge: Judge,
        target: Target,
        precision: Precision,
        outcome: Outcome,
    ) -> Run:
        fields: dict[str, Any] = {
            "graph": graph,
            "precision": precision,
            "device": target.provider.name,
            "evidence": "not_run" if outcome.error else target.evidence,
            "adapter": target.adapter,
            "hardware": target.hardware,
            "note": _note(target, outcome),
        }
        if outcome.layout:
            entries, summary = placement_records(model, outcome.layout, sizes, self._op_types)
            fields |= {"placement": entries, "placement_summary": summary}
            if summary.gpu_node_share:
                fields["latency_ms"] = outcome.latency_ms
            elif fields["evidence"] == "measured":
                fields["note"] = f"{target.provider.title} loaded, but the CPU provider ran every node."
        return make_run(outputs=judge(outcome.outputs), **fields) if outcome.outputs else Run(**fields)


def _start(settings: AuditSettings) -> list[Target]:
    automatic = "auto" in settings.devices and machine_may_have_gpu()
    targets: list[Target] = []
    for name, provider in PROVIDERS.items():
        named = name in settings.devices
        if not named and not automatic:
            continue
        try:
            target = MeasuredTarget(provider, settings.seed)
        except DeviceError as error:
            if not named:
                continue
            for started in targets:
                started.close()
            raise CannotRunError(f"Device {name} cannot be used: {error}.") from None
        if named or target.hardware:
            targets.append(target)
        else:
            target.close()
    return targets


def _note(target: Target, outcome: Outcome) -> str | None:
    title = target.provider.title
    if outcome.error:
        return f"{title} did not run this graph: {outcome.error}."
    if target.evidence == "predicted":
        assert target.table is not None
        numbers = f" Numbers simulated with the {title} profile." if outcome.outputs else ""
        return f"Placement predicted from the kernel table of {target.table.source}.{numbers}"
    return None if target.hardware else "A software adapter: real shaders, run on the CPU."
