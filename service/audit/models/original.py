"""The model under audit: as it was uploaded, as the fp32 reference, and in half precision."""

from dataclasses import dataclass

import onnx_ir as ir

from halfcheck.gpu.formats import FP16, Format
from halfcheck.gpu.simulation.program import Program
from halfcheck.rewrites.retype import FLOAT, widen
from halfcheck.rewrites.structure import walk
from halfcheck.service.audit.models.conversion import Converted, Converter
from halfcheck.service.audit.models.load import LoadedModel
from halfcheck.service.audit.models.naming import UserNames


@dataclass(frozen=True, eq=False)
class Original:
    upload: ir.Model
    reference: Program
    converted: Converted
    """The plain conversion, or the upload itself if that is in half precision."""
    names: UserNames

    @property
    def arrived_in_fp32(self) -> bool:
        return self.reference.model is self.upload

    def refused_nodes(self) -> list[ir.Node]:
        return self.converted.program.schedule.refused_nodes()


def original_of(loaded: LoadedModel, half: Format, seed: int) -> Original:
    upload = loaded.model
    converter = Converter.for_upload(upload, half, seed)
    if loaded.info.stored_precision == "fp32":
        converted = converter.convert(upload)
    else:
        in_fp32 = walk.names(n for n in upload.graph.all_nodes() if any(v.dtype == FLOAT for v in n.outputs))
        converted = Converted(converter.program(upload), widen(upload), frozenset(in_fp32), converter)
        if half is not FP16:
            converted = converter.with_fp32_ports().convert(converted.source, in_fp32)
    return Original(upload, converter.program(converted.source).unrounded(), converted, UserNames(upload))
