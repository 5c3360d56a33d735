"""The decomposed norms that ONNX Runtime turns into one kernel with fp32 statistics.

Its patterns are narrow: a square must be a Pow, and the scale must be there. Each match lists its nodes
in order.
"""

import onnx_ir as ir

from halfcheck.gpu.placement import roles

Match = list[ir.Node]

_LAYER_NORM_OPSET = 17


def layer_norms(model: ir.Model) -> list[Match]:
    found = []
    for core in _normalisers(model):
        centre = _producer(core[0].inputs[0], "Sub")
        mean = centre and _producer(centre.inputs[1], "ReduceMean")
        shift = _only_reader(core[-1], "Add")
        if centre and mean and shift and core[-2].op_type == "Div" and mean.inputs[0] is centre.inputs[0]:
            found.append([mean, centre, *core, shift])
    fused_early = model.opset_imports.get("", 0) >= _LAYER_NORM_OPSET
    return [match for match in found if fused_early or not _follows_transpose(match)]


def rms_norms(model: ir.Model) -> list[Match]:
    return [match for match in _normalisers(model) if not _follows_transpose(match)]


def inner_nodes(matches: list[Match]) -> set[ir.Node]:
    return {node for match in matches for node in match[:-1]}


def folds_into_conv(norm: ir.Node) -> bool:
    """Whether a BatchNormalization becomes part of the weights of the Conv before it."""
    conv = _producer(norm.inputs[0], "Conv")
    if conv is None or _only_reader(conv, norm.op_type) is None:
        return False
    return all(
        roles.is_constant(value) for value in (*conv.inputs[1:], *norm.inputs[1:]) if value is not None
    )


def _follows_transpose(match: Match) -> bool:
    """The optimiser moves a Transpose through the norm before the late fusions, which then miss it."""
    first = _producer(match[0].inputs[0], "Sub") or match[0]
    return _producer(first.inputs[0], "Transpose") is not None


def _normalisers(model: ir.Model) -> list[Match]:
    """x / sqrt(mean(x^2) + epsilon) * scale, also as x * (1 / sqrt(...)) * scale."""
    found = []
    for square in model.graph.all_nodes():
        if square.op_type != "Pow" or _scalar(square.inputs[1]) != 2:
            continue
        chain = [square]
        if not all(_extend(chain, op_type) for op_type in ("ReduceMean", "Add", "Sqrt", "Div")):
            continue
        # An epsilon that rounds to zero is optimised away, and the pattern with it.
        if 0 in map(_scalar, chain[2].inputs):
            continue
        if _scalar(chain[-1].inputs[0]) == 1 and not _extend(chain, "Mul"):
            continue
        if _source(square.inputs[0]) in map(_source, chain[-1].inputs) and _extend(chain, "Mul"):
            found.append(chain)
    return found


def _extend(chain: Match, op_type: str) -> bool:
    reader = _only_reader(chain[-1], op_type)
    chain.extend([reader] if reader else [])
    return reader is not None


def _only_reader(node: ir.Node, op_type: str) -> ir.Node | None:
    readers = node.successors()
    if len(readers) != 1 or node.outputs[0].is_graph_output():
        return None
    if roles.does_nothing(readers[0]):
        return _only_reader(readers[0], op_type)
    return readers[0] if readers[0].op_type == op_type else None


def _source(value: ir.Value | None) -> ir.Value | None:
    node = value and value.producer()
    return _source(node.inputs[0]) if node and roles.does_nothing(node) else value


def _producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    source = _source(value)
    node = source and source.producer()
    return node if node and node.op_type == op_type else None


def _scalar(value: ir.Value | None) -> float | None:
    tensor = value.const_value if value is not None and roles.is_constant(value) else None
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None
