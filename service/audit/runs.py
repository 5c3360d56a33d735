"""The report's records of the runs on the CPU reference and the simulated device."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from halfcheck.gpu.runtime import CPU_PROVIDER, RunError
from halfcheck.rewrites.provenance import origin
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.diagnose.wording import describe_outputs
from halfcheck.service.audit.repair.planner import Candidate
from halfcheck.service.audit.report.base import GraphName
from halfcheck.service.audit.report.placement import NodePlacement
from halfcheck.service.audit.report.runs import OutputMetrics, Run, StressResult
from halfcheck.service.audit.study import Study
from halfcheck.service.audit.subject import Subject

_STAND_IN = "The CPU provider refuses this node, so it was computed from the op's specification."


def cpu_run(graph: GraphName, model: ir.Model, subject: Subject, outputs: list[OutputMetrics]) -> Run:
    refused = {node.name for node in subject.simulator.refused_nodes()}
    nodes = {origin(node): node for node in model.graph.all_nodes()}
    placement = [
        NodePlacement(
            node=name,
            op_type=subject.op_types.get(name, node.op_type),
            provider=CPU_PROVIDER,
            reason=_STAND_IN if node.name in refused else None,
        )
        for name, node in nodes.items()
    ]
    note = "The reference." if graph == "original" else None
    return metrics.make_run(
        graph=graph,
        precision="fp32",
        device="cpu",
        evidence="measured",
        outputs=outputs,
        placement=placement,
        note=note,
    )


def simulated_run(graph: GraphName, subject: Subject, outputs: list[OutputMetrics]) -> Run:
    precision = subject.standard.half.name
    return metrics.make_run(
        graph=graph, precision=precision, device="simulated", evidence="simulated", outputs=outputs
    )


def decides(run: Run) -> bool:
    """Whether the verdict rests on a run. A predicted placement with no numbers is only an outlook."""
    return run.precision in {"fp16", "bf16"} and not (run.evidence == "predicted" and run.passed is None)


def stress_results(study: Study, fixed: Candidate | None) -> Iterator[StressResult]:
    subject = study.subject
    simulator = fixed and subject.simulator_of(fixed.half)
    for variant, observation in study.variants:
        result = partial(StressResult, variant=variant.kind, description=variant.description)
        if isinstance(observation, RunError):
            note = f"The model does not take this variant in fp32 either. {observation}"
            yield result(graph="original", evidence="not_run", note=note)
            continue
        results: dict[GraphName, list[OutputMetrics]] = {"original": observation.outputs}
        if fixed and simulator:
            results["rewritten"] = fixed.results.get(observation) or subject.standard.compare(
                observation.reference, simulator.attempt(variant.sample.feeds)
            )
        for graph, figures in results.items():
            passed = metrics.passed(figures)
            clause = describe_outputs(figures)
            yield result(
                graph=graph,
                evidence="simulated",
                passed=passed,
                error=metrics.largest_error(figures),
                note=None if passed else f"{clause[0].upper()}{clause[1:]}.",
            )
