"""The halves of a row put together in another order, as a rotary embedding does."""

from itertools import pairwise

from halfcheck.rewrites.bounds import sizes
from halfcheck.rewrites.bounds.ranges import Range
from halfcheck.rewrites.bounds.step import Step
from halfcheck.rewrites.bounds.tracing import lossless_source, operands


def shuffled_source(step: Step, axis: int) -> Range | None:
    """The tensor whose entries a Concat joins again, each at most once and perhaps negated."""
    sources, cuts = set(), []
    for value in operands(step.node):
        node = lossless_source(value).producer()
        if node is not None and node.op_type == "Neg":
            node = lossless_source(operands(node)[0]).producer()
        if node is None or node.op_type != "Slice" or len(operands(node)) < 4:
            return None
        x, *given = operands(node)
        shape = step.scope.known(x).shape
        start, end, axes, *stride = (sizes.static(step.scope.known(each).items) for each in given)
        if not shape or not start or not end or axes not in ((axis,), (axis + len(shape),)):
            return None
        if stride not in ([], [(1,)]) or shape[axis].value is None:
            return None
        sources.add(lossless_source(x))
        cuts.append(slice(start[0], end[0]).indices(shape[axis].factor)[:2])
    if len(sources) > 1 or any(first[1] > second[0] for first, second in pairwise(sorted(cuts))):
        return None
    return step.scope.known(sources.pop())
