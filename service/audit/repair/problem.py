"""All that a plan may look at."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

import onnx_ir as ir

from halfcheck.gpu.measure.ranges import Ranges
from halfcheck.rewrites.bounds import Analysis
from halfcheck.rewrites.structure.state import carried_state
from halfcheck.service.audit import thresholds
from halfcheck.service.audit.compare.comparison import Expectation
from halfcheck.service.audit.diagnose.proofs import Scope
from halfcheck.service.audit.diagnose.trials import Fault
from halfcheck.service.audit.errors import UnusableInputError
from halfcheck.service.audit.models.conversion import Converted, Converter
from halfcheck.service.audit.models.naming import UserNames
from halfcheck.service.audit.models.original import Original
from halfcheck.service.audit.options import AuditSettings
from halfcheck.service.audit.repair.reach import Reach
from halfcheck.service.audit.repair.rewrite_file import raised


@dataclass(frozen=True)
class Orders:
    """What the user asked of the fixed model."""

    source: ir.Model
    """The fp32 graph, in the opset to write."""
    converter: Converter
    keep_fp32: frozenset[str]


@dataclass(frozen=True)
class Problem:
    original: Converted
    orders: Orders
    scope_with_tf32: Scope
    samples: Sequence[Expectation]
    """Those that are not held out."""
    variants: Sequence[Expectation]
    faults: Sequence[Fault]
    ranges: Ranges
    bounds: Analysis
    flops: Mapping[str, int]

    @cached_property
    def scope(self) -> Scope:
        """TF32 has a remedy of its own, and would only mislead the ranking."""
        return self.scope_with_tf32.without_tf32()

    @property
    def expectations(self) -> list[Expectation]:
        return [*self.samples, *self.variants]

    def reach(self, model: ir.Model, ranges: Ranges, bounds: Analysis) -> Reach:
        headroom = thresholds.HALF_SUM_PROOF_HEADROOM if self.scope.half_sums else thresholds.PROOF_HEADROOM
        return Reach(ranges, bounds, self.original.program.half, headroom).for_proof(model)


def _matching_nodes(patterns: Iterable[str], names: UserNames) -> frozenset[str]:
    """By name or op type. An exact name counts even if it has a pattern's brackets."""
    found: set[str] = set()
    for pattern in patterns:
        nodes = [
            n
            for n, op in names.op_types.items()
            if n == pattern or fnmatchcase(n, pattern) or fnmatchcase(op, pattern)
        ]
        if not nodes:
            raise UnusableInputError(
                f"No node's name or op type matches {pattern!r}, which is to stay in fp32."
            )
        found.update(nodes)
    return frozenset(found)


def orders_of(original: Original, settings: AuditSettings, feedback: Mapping[str, str]) -> Orders:
    source, converter = original.reference.model, original.converted.converter
    half, types = (
        converter.half.dtype,
        {
            v.name or "": v.dtype
            for v in (*original.upload.graph.inputs, *original.upload.graph.outputs)
            if v.dtype
        },
    )
    if settings.io == "half":
        tensors = {
            v.name for v in (*source.graph.inputs, *source.graph.outputs) if isinstance(v.type, ir.TensorType)
        }
        tensors -= set(carried_state(source, feedback).ports)
        types |= {
            name: half for name, dtype in types.items() if dtype == ir.DataType.FLOAT and name in tensors
        }
    if types != converter.port_types:
        converter = replace(converter, port_types=types)
    return Orders(
        raised(source, settings.opset), converter, _matching_nodes(settings.keep_fp32, original.names)
    )
