"""Turns a graph's layout into report records, with one entry per node of the user's file."""

from collections.abc import Mapping

import onnx_ir as ir

from halfcheck.gpu.placement.layout import Layout, Site
from halfcheck.gpu.placement.sizes import Sizes
from halfcheck.rewrites.provenance import origin
from halfcheck.service.audit.report.placement import Copy, NodePlacement, PlacementSummary


def sites_by_origin(model: ir.Model, layout: Layout) -> dict[str, tuple[ir.Node, Site]]:
    """Where a user's node became several, the one that fared worst speaks for them."""
    worst: dict[str, tuple[ir.Node, Site]] = {}
    for node in model.graph.all_nodes():
        name, entry = origin(node), (node, layout.sites[node.name or ""])
        worst[name] = max(worst.get(name, entry), entry, key=lambda pair: _weight(*pair))
    return worst


def placement_records(
    model: ir.Model, layout: Layout, sizes: Sizes, op_types: Mapping[str, str]
) -> tuple[list[NodePlacement], PlacementSummary]:
    """`op_types` has the user's nodes, which a rewritten graph may no longer hold."""
    sites = sites_by_origin(model, layout)
    entries = [
        NodePlacement(
            node=name,
            op_type=op_types.get(name, node.op_type),
            provider=site.provider,
            reason=site.reason,
            fallback=site.fallback,
        )
        for name, (node, site) in sites.items()
    ]
    nodes = [(site, 1) for _, site in sites.values()]
    working = (node for node in model.graph.all_nodes() if not _is_added_cast(node))
    flops = [(layout.sites[node.name or ""], sizes.flops(node)) for node in working]
    values = {value.name: value for node in model.graph.all_nodes() for value in node.outputs}
    copies = [
        Copy(
            tensor=each.tensor,
            direction=each.direction,
            bytes=sizes.bytes(values.get(each.tensor)) if each.bytes is None else each.bytes,
        )
        for each in layout.transfers
    ]
    return entries, PlacementSummary(
        gpu_node_share=_gpu_share(nodes), gpu_flop_share=_gpu_share(flops), copies=copies
    )


def _is_added_cast(node: ir.Node) -> bool:
    return node.op_type == "Cast" and node.name != origin(node)


def _weight(node: ir.Node, site: Site) -> tuple[bool, ...]:
    # The Casts that the conversion put around a node say less about it than the node does.
    return site.fallback == "unintended", not _is_added_cast(node), site.kernel is not None, site.on_gpu


def _gpu_share(amounts: list[tuple[Site, int]]) -> float:
    """Of the nodes that run. Folded and removed ones count on neither side."""
    total = sum(amount for site, amount in amounts if site.kernel is not None)
    on_cpu = sum(amount for site, amount in amounts if site.fallback)
    return 1 - on_cpu / total if total else 1.0
