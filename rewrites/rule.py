"""What a rule is, and what it says about a node."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from halfcheck.rewrites.builder import Builder, initializer
from halfcheck.rewrites.names import Names
from halfcheck.rewrites.rules.patterns.values import array, is_foldable, operands

# Earlier versions want every initializer to be an input too.
FIRST_IR_WITH_CONSTANTS = 4


@dataclass(frozen=True)
class Context:
    """What a matcher may need to know of the model around a node."""

    opset: int
    owners: Mapping[ir.Graph, ir.Node]
    """The If, Loop or Scan that holds each subgraph."""


@dataclass(frozen=True, eq=False)
class Match:
    """A rule's plan for one site: `build` gives the value that replaces the output of `root`."""

    root: ir.Node
    inputs: Sequence[ir.Value | None]
    """Where the pattern ends: at least every value, other than constants, that `build` reads."""
    build: Callable[[Builder], ir.Value]
    warnings: Sequence[str] = ()
    companions: Sequence["Match"] = ()
    """Changes elsewhere that this one needs. Each must be right on its own, as sites may share it."""


@dataclass(frozen=True)
class Refusal:
    """A real candidate that cannot be rewritten."""

    node: ir.Node
    reason: str


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str
    roots: frozenset[str] = field(repr=False)
    """The op types that `match` is offered."""
    match: Callable[[ir.Node, Context], Match | Refusal | None] = field(repr=False)
    exact: bool = True
    """Whether the change is an identity in exact arithmetic."""
    lowers: bool = False
    """Whether it serves placement, by trading an op for ones that more providers run."""


class Proposal:
    """A match that can be measured on its own, and applied. It is spent once its model changes."""

    def __init__(self, model: ir.Model, rule: Rule, match: Match) -> None:
        self.rule = rule
        self.match = match
        self.root = match.root
        self.warnings = list(match.warnings)
        self.nodes, self.inputs = _extent(match)
        self._opset = model.opset_imports[""]
        self._ir_version = max(model.ir_version, FIRST_IR_WITH_CONSTANTS)

    def before(self) -> ir.Model:
        """The matched nodes as a model, whose inputs have the names of `inputs`."""
        site = _Site(self.inputs, self._opset, self._ir_version)
        for node in self.nodes:
            site.copy(node)
        site.graph.outputs.append(site.stand_in(self.root.outputs[0]))
        return site.model

    def after(self) -> ir.Model:
        """The replacement as a model, with the inputs and the output of `before`."""
        site = _Site(self.inputs, self._opset, self._ir_version)
        builder = Builder(self.root, self.rule.name, self._opset, Names(site.model), site.stand_in)
        result = self.match.build(builder)
        take_over(result, self.root.outputs[0])
        for value in builder.initializers:
            site.graph.register_initializer(value)
        site.graph.extend(builder.nodes)
        site.graph.outputs.append(result)
        return site.model


def take_over(new: ir.Value, old: ir.Value) -> None:
    """Give `new` the name and the declared type of the value that it replaces."""
    new.name, new.doc_string = old.name, old.doc_string
    new.metadata_props.update(old.metadata_props)
    if old.shape is not None:
        new.shape = old.shape.copy()


def _extent(match: Match) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes between the match's inputs and its root, in running order, and what they read."""
    boundary = dict.fromkeys(value for value in match.inputs if value is not None and not is_foldable(value))
    nodes: dict[ir.Node, None] = {}
    pending = [match.root]
    while pending:
        node = pending[-1]
        # Matchers look through a CastLike without following the tensor that lends its type.
        ends = operands(node)[1:] if node.op_type == "CastLike" else []
        inside = [value for value in operands(node) if value not in boundary and not is_foldable(value)]
        earlier = []
        for value in inside:
            if (producer := value.producer()) is None or value in ends:
                boundary[value] = None
            elif producer not in nodes:
                earlier.append(producer)
        if earlier:
            pending += earlier
        else:
            nodes[pending.pop()] = None
    return list(nodes), list(boundary)


class _Site:
    """A graph of its own, with stand-ins for the values of a model."""

    def __init__(self, inputs: Sequence[ir.Value], opset: int, ir_version: int) -> None:
        self._stand_ins = {value: _twin(value) for value in inputs}
        self.graph = ir.Graph(
            list(self._stand_ins.values()), [], nodes=[], name="site", opset_imports={"": opset}
        )
        self.model = ir.Model(self.graph, ir_version=ir_version)

    def stand_in(self, value: ir.Value) -> ir.Value:
        if value not in self._stand_ins:
            self._stand_ins[value] = initializer(value.name, ir.tensor(array(value)))
            self.graph.register_initializer(self._stand_ins[value])
        return self._stand_ins[value]

    def copy(self, node: ir.Node) -> None:
        inputs = [None if value is None else self.stand_in(value) for value in node.inputs]
        outputs = [_twin(value) for value in node.outputs if value.name]
        self._stand_ins.update(zip(node.outputs, outputs, strict=False))
        self.graph.append(
            ir.node(
                node.op_type,
                inputs,
                dict(node.attributes),
                outputs=outputs,
                name=node.name,
                metadata_props=dict(node.metadata_props),
            )
        )


def _twin(value: ir.Value) -> ir.Value:
    dtype = None if value.dtype is None else ir.TensorType(value.dtype)
    return ir.Value(name=value.name, type=dtype, shape=None if value.shape is None else value.shape.copy())
