"""Makes the model that a plan describes."""

from dataclasses import dataclass

import onnx_ir as ir

from halfcheck.rewrites.names import Names
from halfcheck.rewrites.rescale import rescale
from halfcheck.rewrites.structure import walk
from halfcheck.service.audit.models.conversion import Converted
from halfcheck.service.audit.repair.plan import Plan


@dataclass(frozen=True, eq=False)
class Candidate:
    plan: Plan
    converted: Converted


def build(plan: Plan, rewritten: ir.Model, original: Converted) -> Candidate:
    """`rewritten` is the fp32 graph with the plan's rules applied. It is left as it is."""
    kept = {remedy.node for remedy in plan.kept_fp32}
    if rewritten is original.source and not plan.rescales and kept == original.kept_fp32:
        return Candidate(plan, original)
    if plan.rescales:
        rewritten = rewritten.clone()
        nodes, names = {node.name: node for node in rewritten.graph.all_nodes()}, Names(rewritten)
        for remedy in plan.rescales:
            kept |= walk.names(rescale(nodes[remedy.node], remedy.exponents, names))
    return Candidate(plan, original.converter.convert(rewritten, kept))
