"""Which devices an audit targets."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from halfcheck.gpu.providers import PROVIDERS
from halfcheck.gpu.providers.base import DeviceError, machine_may_have_gpu
from halfcheck.service.audit.devices.target import MeasuredTarget, PredictedTarget, Target
from halfcheck.service.audit.errors import CannotRunError
from halfcheck.service.audit.options import AuditSettings


@dataclass(frozen=True)
class Targets:
    required: tuple[Target, ...] = ()
    """The model must hold on these."""
    outlook: PredictedTarget | None = None
    """It only adds its placement to a report."""


@contextmanager
def open_targets(settings: AuditSettings) -> Iterator[Targets]:
    """Raises `CannotRunError` for a named device that cannot load."""
    if settings.precision != "fp16":
        yield Targets()
        return
    with ExitStack() as processes:
        running = {t.provider.name: processes.enter_context(closing(t)) for t in _start(settings)}
        predicted = {
            n: PredictedTarget(PROVIDERS[n], settings.seed) for n in settings.predict if n not in running
        }
        wants_outlook = "cuda" not in {*running, *predicted} and set(settings.devices) - {"none"}
        outlook = PredictedTarget(PROVIDERS["cuda"], settings.seed) if wants_outlook else None
        yield Targets((*running.values(), *predicted.values()), outlook)


def _start(settings: AuditSettings) -> Iterator[MeasuredTarget]:
    automatic = "auto" in settings.devices and machine_may_have_gpu()
    for name, provider in PROVIDERS.items():
        named = name in settings.devices
        if not named and not automatic:
            continue
        try:
            target = MeasuredTarget(provider, settings.seed)
        except DeviceError as error:
            if named:
                raise CannotRunError(f"Device {name} cannot be used: {error}.") from None
            continue
        if named or target.hardware:
            yield target
        else:
            target.close()
