"""Walks back from a value, past the Casts and copies that a conversion adds."""

from collections.abc import Iterator
from itertools import pairwise

import onnx_ir as ir

from halfcheck.rewrites.bounds.formats import FORMATS, Format, format_of
from halfcheck.rewrites.bounds.step import ENTRIES, Kind

_DEEPEST_TWIN = 4
_DEEPEST_FEEDER = 8


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def is_copy(node: ir.Node) -> bool:
    if node.domain:
        return False
    if node.op_type in ("Cast", "CastLike"):
        return node.outputs[0].dtype in FORMATS and operands(node)[0].dtype in FORMATS
    return node.op_type == "Identity" or (node.op_type == "Concat" and len(node.inputs) == 1)


def is_elementwise(node: ir.Node) -> bool:
    found = ENTRIES.get((node.domain, node.op_type))
    return found is not None and (found.kind is Kind.ELEMENTWISE or is_copy(node))


def copies(value: ir.Value) -> Iterator[ir.Value]:
    """The value, and each that it is a copy of."""
    yield value
    while (node := value.producer()) is not None and is_copy(node):
        value = operands(node)[0]
        yield value


def original(value: ir.Value) -> ir.Value:
    *_, first = copies(value)
    return first


def narrowings(value: ir.Value) -> list[Format]:
    """The formats that the value was rounded to since its original."""
    formats = [stored for each in copies(value) if (stored := format_of(each))]
    return [new for new, old in pairwise(formats) if loses_values(old, new)]


def loses_values(old: Format, new: Format) -> bool:
    return new.digits < old.digits or new.least_exponent > old.least_exponent


def lossless_source(value: ir.Value) -> ir.Value:
    """The earliest value that holds the very same numbers."""
    while (node := value.producer()) is not None and is_copy(node):
        old, new = format_of(operands(node)[0]), format_of(value)
        if old and new and loses_values(old, new):
            break
        value = operands(node)[0]
    return value


def maker(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The node that computes the value's original, if it is one of these standard ops."""
    node = original(value).producer()
    return node if node is not None and not node.domain and node.op_type in op_types else None


def identical(a: ir.Value | None, b: ir.Value | None, depth: int = _DEEPEST_TWIN) -> bool:
    """Whether two values hold the same numbers, perhaps because one computation was written twice."""
    if a is None or b is None:
        return a is b
    a, b = lossless_source(a), lossless_source(b)
    if a is b:
        return True
    if a.dtype != b.dtype or not depth:
        return False
    first, second = a.producer(), b.producer()
    if first is None or second is None:
        tensors = [v.const_value for v in (a, b) if v.const_value is not None and not v.is_graph_input()]
        small = [(t.shape, t.tobytes()) for t in tensors if t.size <= 8 and t.dtype != ir.DataType.STRING]
        return len(small) == 2 and small[0] == small[1]
    return (
        first.op_type == second.op_type
        and (is_elementwise(first) or first.op_type.startswith("Reduce") or first.op_type == "Unsqueeze")
        and first.domain == second.domain
        and len(first.inputs) == len(second.inputs)
        and _settings(first) == _settings(second)
        and all(identical(x, y, depth - 1) for x, y in zip(first.inputs, second.inputs, strict=True))
    )


def _settings(node: ir.Node) -> dict[str, object]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def light_feeders(value: ir.Value) -> list[ir.Node]:
    """The cheap float arithmetic just ahead of a value, such as a guard and what it guards."""
    found: dict[ir.Node, None] = {}
    level = [value]
    for _ in range(_DEEPEST_FEEDER):
        producers = (each.producer() for each in level if each.dtype in FORMATS)
        fresh = [node for node in producers if node is not None and node not in found and _is_light(node)]
        found.update(dict.fromkeys(fresh))
        level = [each for node in fresh if not _is_square(node) for each in operands(node)]
    return list(found)


def _is_square(node: ir.Node) -> bool:
    return node.op_type == "Pow" or (node.op_type == "Mul" and identical(node.inputs[0], node.inputs[1]))


def _is_light(node: ir.Node) -> bool:
    found = ENTRIES.get((node.domain, node.op_type))
    is_reduction = node.op_type.startswith("Reduce") or node.op_type == "Softmax"
    return found is not None and (found.kind in (Kind.ELEMENTWISE, Kind.MOVES) or is_reduction)
