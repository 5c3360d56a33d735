"""The samples of an audit: those that were given, or else generated ones."""

from dataclasses import dataclass
from pathlib import Path

from halfcheck.service.audit.inputs.generate import generate_samples
from halfcheck.service.audit.inputs.samples import load_samples
from halfcheck.service.audit.inputs.scenario import Scenario
from halfcheck.service.audit.models.load import LoadedModel
from halfcheck.service.audit.options import AuditOptions


@dataclass(frozen=True)
class Samples:
    scenarios: list[Scenario]
    notes: list[str]


def gather_samples(path: Path, loaded: LoadedModel, options: AuditOptions) -> Samples:
    if not options.inputs:
        return Samples(*generate_samples(loaded.model, options.dims, options.seed))
    samples, notes = load_samples(options.inputs, loaded.model)
    unused = ["The given sizes of dimensions were not used: they apply to generated inputs."]
    return Samples(samples, notes + (unused if options.dims else []))
