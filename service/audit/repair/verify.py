"""Checks a written model file, as its user will load it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from halfcheck.gpu.interpreter.stand_ins import may_be_random
from halfcheck.gpu.providers.cpu import run_file
from halfcheck.gpu.runtime import RunError
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.diagnose.wording import describe_outputs
from halfcheck.service.audit.errors import HalfcheckError
from halfcheck.service.audit.models.load import load_model
from halfcheck.service.audit.report.figures import count, error
from halfcheck.service.audit.report.repair import Check
from halfcheck.service.audit.report.runs import OutputMetrics, Run
from halfcheck.service.audit.study import Observation
from halfcheck.service.audit.subject import Subject

_SIDE_BY_SIDE_UP_TO_BYTES = 2**29


@dataclass(frozen=True)
class Verification:
    checks: list[Check]
    outputs: list[OutputMetrics]
    """Of the file in simulation, over all samples."""


def verify_file(path: Path, size: int, subject: Subject, observations: Sequence[Observation]) -> Verification:
    """`size` is in bytes, and includes the model's data file."""
    checker = _full_checker(path, subject.upload)
    # ONNX Runtime takes as long to load the file as the simulation does, and needs no Python for it.
    with ThreadPoolExecutor(1) as beside:
        runtime = beside.submit(_plain_runtime, path, subject, observations[0])
        if size > _SIDE_BY_SIDE_UP_TO_BYTES:
            wait([runtime])  # Each holds its own copy of the weights.
        simulated = _simulate_file(path, subject, observations)
    return Verification([checker, runtime.result(), *simulated.checks], simulated.outputs)


def _simulate_file(path: Path, subject: Subject, observations: Sequence[Observation]) -> Verification:
    compare = subject.standard.compare
    try:
        model = load_model(path).model
    except HalfcheckError as refusal:
        reloads = Check(name="reloads", passed=False, detail=str(refusal))
        return Verification([reloads], compare(observations[0].reference, refusal))
    checks = [_same_ports(model, subject.upload)]
    simulator = subject.simulator_of(model)
    results = [compare(o.reference, simulator.attempt(o.sample.feeds)) for o in observations]
    for name, held_out in (("simulation", False), ("held_out_samples", True)):
        chosen = [result for result, o in zip(results, observations, strict=True) if o.held_out == held_out]
        if chosen:
            which = " that the plan never saw" if held_out else ""
            checks.append(
                _tolerance(name, metrics.worst(chosen), f"Simulated on {count(len(chosen), 'sample')}{which}")
            )
    return Verification(checks, metrics.worst(results))


def device_check(run: Run) -> Check:
    if run.passed is None:
        return Check(name=run.device, passed=False, detail=run.note or "It did not run.")
    where = f"{run.evidence.capitalize()} on {run.device}" + (
        " (software adapter)" if run.hardware is False else ""
    )
    return _tolerance(run.device, run.outputs, where)


def _tolerance(name: str, outputs: list[OutputMetrics], where: str) -> Check:
    passed = metrics.passed(outputs)
    result = f"the error is {error(metrics.largest_error(outputs))}" if passed else describe_outputs(outputs)
    return Check(name=name, passed=passed, detail=f"{where}, {result}.")


def _full_checker(path: Path, upload: ir.Model) -> Check:
    version = upload.opset_imports.get("", 1)
    ops = {node.op_type for node in upload.graph.all_nodes() if not node.domain}
    runtime_only = sorted(op for op in ops if not onnx.defs.has(op, version))
    detail = "It passes ONNX's checker with full type and shape inference"
    try:
        if runtime_only:
            detail += f", apart from the upload's {', '.join(runtime_only)}, which only ONNX Runtime defines"
            _check_without(path, runtime_only)
        else:
            onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as failure:
        return Check(name="checker", passed=False, detail=" ".join(str(failure).split()))
    return Check(name="checker", passed=True, detail=f"{detail}.")


def _check_without(path: Path, op_types: list[str]) -> None:
    """The checker passes over ops of a domain that it does not know."""
    model = ir.load(path)
    model.opset_imports["unchecked"] = 1
    for node in model.graph.all_nodes():
        if node.op_type in op_types:
            node.domain = "unchecked"
    relabelled = path.with_name(f"unchecked-{path.name}")
    ir.save(model, relabelled)
    onnx.checker.check_model(relabelled, full_check=True)


def _plain_runtime(path: Path, subject: Subject, observation: Observation) -> Check:
    try:
        outputs = run_file(path, observation.sample.feeds)
    except RunError as failure:
        return Check(name="onnxruntime", passed=False, detail=str(failure))
    where = "It loads and runs in plain ONNX Runtime"
    if outputs is None or may_be_random(subject.op_types.values()):
        return Check(name="onnxruntime", passed=True, detail=f"{where}; its values there were not compared.")
    return _tolerance(
        "onnxruntime",
        subject.standard.compare(observation.reference, outputs),
        f"{where}. On its CPU provider",
    )


def _same_ports(model: ir.Model, upload: ir.Model) -> Check:
    def ports(graph: ir.Graph) -> list[list[tuple[str | None, ir.TypeProtocol | None]]]:
        return [[(value.name, value.type) for value in side] for side in (graph.inputs, graph.outputs)]

    same = ports(model.graph) == ports(upload.graph)
    verb = "are the" if same else "differ from the"
    return Check(name="interface", passed=same, detail=f"Input and output names and types {verb} upload's.")
