"""The model under audit, in the three forms that the engine works with."""

from collections.abc import Collection
from functools import cached_property

import onnx
import onnx_ir as ir

from halfcheck.gpu.interpreter import schemas
from halfcheck.gpu.simulation.program import Simulator
from halfcheck.rewrites.convert import HalfSlots, to_fp16
from halfcheck.rewrites.provenance import origin
from halfcheck.rewrites.retype import FLOAT, widen
from halfcheck.rewrites.structure.walk import names
from halfcheck.service.audit.compare.metrics import Standard
from halfcheck.service.audit.inputs.scenario import Sample
from halfcheck.service.audit.models.load import LoadedModel


class Subject:
    """`upload` is the user's graph, `wide` that graph in fp32, and `plain` the original in half precision."""

    def __init__(self, loaded: LoadedModel, standard: Standard, seed: int) -> None:
        self.upload = loaded.model
        self.standard = standard
        self.seed = seed
        self.arrived_in_fp32 = loaded.info.stored_precision == "fp32"
        graph = self.upload.graph
        self.port_types = {v.name: v.dtype for v in (*graph.inputs, *graph.outputs) if v.name and v.dtype}
        self.op_types = {origin(node): node.op_type for node in graph.all_nodes()}
        self.wide = self.upload if self.arrived_in_fp32 else widen(self.upload)
        self.plain = self.convert(self.wide) if self.arrived_in_fp32 else self.upload
        self.simulator = self.simulator_of(self.plain)

    @cached_property
    def stored_in_fp32(self) -> set[str]:
        """The nodes that the author of a mixed model chose to leave in fp32."""
        if self.arrived_in_fp32:
            return set()
        return names(n for n in self.upload.graph.all_nodes() if any(v.dtype == FLOAT for v in n.outputs))

    def convert(self, wide: ir.Model, keep_fp32: Collection[str] = (), *, ports: bool = True) -> ir.Model:
        """With `ports`, the inputs and outputs get the upload's types; without, they stay in fp32."""
        port_types = self.port_types if ports else None
        return to_fp16(wide, keep_fp32, port_types=port_types, signatures=self._runtime_signatures)

    def simulator_of(self, model: ir.Model) -> Simulator:
        return Simulator(model, self.standard.half, self.seed)

    def is_added_cast(self, node: ir.Node) -> bool:
        return node.op_type == "Cast" and node.name not in self.op_types

    def tensor_name(self, value: ir.Value) -> str:
        """The user's name for a tensor of a converted graph, whose inputs and outputs pass through Casts."""
        producer = value.producer()
        ends = list(producer.inputs) if producer and self.is_added_cast(producer) else []
        ends += [user.outputs[0] for user in value.consumers() if self.is_added_cast(user)]
        return next((end.name for end in ends if end and end.name in self.port_types), value.name) or ""

    def widened(self, sample: Sample) -> Sample:
        """The sample for a graph whose half-precision inputs were widened."""
        half = {name for name, dtype in self.port_types.items() if dtype.name in {"FLOAT16", "BFLOAT16"}}
        feeds = {k: v.astype("float32") if k in half else v for k, v in sample.feeds.items()}
        return Sample(sample.name, feeds, sample.generated)

    @cached_property
    def _runtime_signatures(self) -> dict[tuple[str, str], HalfSlots]:
        """Which slots of the ops that only ONNX Runtime defines may be fp16."""
        signatures: dict[tuple[str, str], HalfSlots] = {}
        for domain, op_type in {(node.domain, node.op_type) for node in self.upload.graph.all_nodes()}:
            version = self.upload.opset_imports.get(domain, 1)
            if not onnx.defs.has(op_type, version, domain) and (
                found := schemas.signature(domain, op_type, version)
            ):
                inputs, outputs = (
                    ["tensor(float16)" in found.allowed.get(variable, ()) for variable in variables]
                    for variables in (found.inputs, found.outputs)
                )
                signatures[domain, op_type] = inputs, outputs
        return signatures
