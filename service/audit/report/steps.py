"""How one sample fares over a run of many steps."""

from halfcheck.service.audit.report.base import Record
from halfcheck.service.audit.report.figures import error, number


class StepError(Record):
    step: int
    """From 1. A long run has a point for every few steps, with the worst since the point before."""
    error: float
    """The largest `relative_l2` among the outputs."""
    passed: bool


class Divergence(Record):
    """The first step at which greedy decoding picks another token than the reference does."""

    step: int
    row: int
    """In the batch, from 0."""
    margin: float
    """How far the reference's pick leads the other, in the reference's logits."""


class StepsResult(Record):
    count: int
    errors: list[StepError]
    decodes: bool = False
    """The model picks tokens."""
    divergence: Divergence | None = None
    reference_text: str | None = None
    """What the reference writes after the prompt, in the row that diverges or else in the first."""
    text: str | None = None
    """What this program writes there when it gets its own tokens. Null on a device that diverges."""

    @property
    def sentence(self) -> str:
        """All but the texts."""
        if not self.errors:
            return "The run stops before its last step."
        first, last, worst = self.errors[0], self.errors[-1], max(self.errors, key=lambda each: each.error)
        points = {each.step: each for each in (first, worst, last)}.values()
        said = "The error is " + ", ".join(f"{error(each.error)} at step {each.step:,}" for each in points)
        if failed := next((each for each in self.errors if not each.passed), None):
            said += f"; it fails from step {failed.step:,}"
        if not self.decodes:
            return f"{said}."
        if self.divergence is None:
            return f"{said}. Greedy decoding picks the same tokens."
        return (
            f"{said}. Greedy decoding first differs at step {self.divergence.step:,}, "
            f"where the reference's pick leads by {number(self.divergence.margin)}."
        )
