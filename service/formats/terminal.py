"""The summary that a user reads after an audit. It fits one screen unless it is verbose."""

import math
import os
import shutil
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import click

from halfcheck.service.audit.report import Report
from halfcheck.service.audit.report.figures import count
from halfcheck.service.audit.report.findings import Finding
from halfcheck.service.audit.report.placement import NodePlacement
from halfcheck.service.audit.report.runs import Run
from halfcheck.service.formats.behaviour import Remark, reference_remarks, step_remarks, task_remarks
from halfcheck.service.formats.confidence import SELF_COMPARED, Standing, qualified, verdict_confidence
from halfcheck.service.formats.wording import (
    audit_facts,
    describe_fixed,
    describe_latencies,
    describe_price,
    describe_tradeoff,
    evidence_of,
    figure,
    first_of,
    precision_of,
    printable,
    result_of,
)
from halfcheck.service.gate import GateResult

SCREEN_LINES = 40
WIDTH = 100
_OUTPUTS_SHOWN = 4
_GOOD, _BAD, _RISKY, _WEAK = "green", "red", "yellow", "magenta"
_VERDICT_COLOURS = {"safe": _GOOD, "repaired": _RISKY, "unsafe": _BAD}
_SEVERITY_COLOURS = {"error": _BAD, "warning": _RISKY, "info": None}
# An entry is its heading, which names a node and is never wrapped or cut, then the lines that explain it.
Entry = list[str]


@dataclass
class _Section:
    title: str
    entries: list[Entry]
    noun: str
    shown: list[int] = field(init=False)
    """How many lines of each entry are on the screen."""

    def __post_init__(self) -> None:
        self.shown = [0] * len(self.entries)

    def lines(self) -> list[str]:
        if not self.entries:
            return []
        body = [line for entry, shown in zip(self.entries, self.shown, strict=True) for line in entry[:shown]]
        hidden = f" ({count(self.shown.count(0), self.noun)} not shown)" if 0 in self.shown else ""
        return [click.style(self.title, bold=True) + hidden, *body]


def print_report(
    report: Report,
    gate: GateResult | None = None,
    *,
    verbose: bool = False,
    fixed_path: Path | None = None,
    policy_path: Path | None = None,
    err: bool = False,
    lines_shown: int = 0,
) -> None:
    """Print the summary, in colour on a terminal.

    `fixed_path` is where the fixed model was asked for. `lines_shown` of the screen are taken already.
    """
    _print(_Summary(report, gate, verbose, fixed_path, policy_path, _width()).lines(lines_shown), err)


def print_diagnosis(summary: str, findings: Sequence[Finding], *, err: bool = False) -> int:
    """Print what is known before the repair, and return how many lines that took."""
    causes = [each.node for each in findings if each.severity == "error"]
    where = f" It begins at {first_of(causes)}." if causes else ""
    lines = textwrap.wrap(
        printable(f"So far: {summary}{where}"), _width(), break_long_words=False, break_on_hyphens=False
    )
    _print(lines, err)
    return len(lines)


def _width() -> int:
    return max(40, min(WIDTH, shutil.get_terminal_size((WIDTH, SCREEN_LINES)).columns))


def _print(lines: list[str], err: bool) -> None:
    click.echo("\n".join(lines), err=err, color=False if os.environ.get("NO_COLOR") else None)


@dataclass
class _Summary:
    report: Report
    gate: GateResult | None
    verbose: bool
    fixed_path: Path | None
    policy_path: Path | None
    width: int

    def lines(self, taken: int) -> list[str]:
        report = self.report
        errors, warnings, infos = (
            _Section(
                title, [self.finding(each) for each in report.findings if each.severity == severity], noun
            )
            for title, severity, noun in [
                ("Root causes", "error", "error"),
                ("Risks", "warning", "warning"),
                ("Harmless", "info", "finding"),
            ]
        )
        runs = _Section("Runs (relative L2 error against the fp32 reference)", self.runs(), "row")
        placement = _Section("Placement", self.placement(), "run")
        changes = _Section("Changes", self.rewrites("kept"), "change")
        refusals = _Section("Refused rewrites", self.rewrites("refused"), "refusal")
        stress = _Section("Stress runs", self.stress(), "run")
        notes = _Section("Notes", [self.wrap(note, 2, 4) for note in report.notes], "note")
        checks = _Section("Gate checks", self.gate_checks(), "check")

        standing = Standing.of(report)
        confidence = _Section(standing.heading, self.confidence(standing), "line")
        points = [self.wrap(describe_tradeoff(each, report.precision), 2, 4) for each in report.tradeoffs]
        tradeoffs = _Section("No repair holds. The best for each cost (simulated)", points, "point")

        tasks = _Section("In the task's terms", self.remarks(task_remarks(report)), "line")
        steps = _Section("Steps", self.remarks(step_remarks(report)), "run")
        title = f"Against {printable(report.reference.name)}" if report.reference else ""
        source = _Section(title, self.remarks(reference_remarks(report)), "line")

        sections = [errors, warnings, infos, confidence, source, runs, tasks, steps, placement, changes]
        sections += [tradeoffs, refusals, stress, notes, checks]
        if not self.verbose:
            sections = [each for each in sections if not any(each is it for it in (infos, refusals, stress))]
        head, tail = self.head(), self.tail()
        spare = SCREEN_LINES - taken - self.height(head + tail) - sum(bool(each.entries) for each in sections)

        # In order of what a reader needs: (section, how many entries, whole or only the heading).
        everything = max(len(each.entries) for each in sections)
        wishes = [
            *[(errors, 1, True), (confidence, 1, True), (runs, 7, False), (checks, 2, True)],
            *[(errors, 5, False), (confidence, 3, True), (tradeoffs, 4, True), (notes, 1, True)],
            *[(source, 3, True), (steps, 2, False), (tasks, 2, True), (steps, 1, True)],
            *[(placement, 2, False), (changes, 2, False), (warnings, 1, False), (errors, 3, True)],
            *[(errors, everything, False), (errors, everything, True), (placement, 4, True)],
            *[(changes, 4, False), (warnings, 3, False), (warnings, 2, True), (runs, everything, True)],
            *[(checks, 5, True), (confidence, 5, True), (notes, 3, True), (changes, 3, True)],
            *[(steps, 2, True), (tasks, 4, True)],
        ]
        if self.verbose:
            wishes = [(each, everything, True) for each in sections]
        for section, how_many, whole in wishes:
            for index, entry in enumerate(section.entries[:how_many]):
                wanted = len(entry) if whole else 1
                cost = self.height(entry[section.shown[index] : wanted])
                if cost > spare and not self.verbose:
                    break
                spare -= cost
                section.shown[index] = max(section.shown[index], wanted)
        blocks = [each.lines() for each in sections if each.entries]
        gap = [""] if self.verbose or spare >= len(blocks) - 1 else []
        return [*head, *[line for block in blocks for line in (*gap, *block)][len(gap) :], *tail]

    def height(self, lines: list[str]) -> int:
        rows = (row for line in lines for row in click.unstyle(line).split("\n"))
        return sum(math.ceil(len(row) / self.width) or 1 for row in rows)

    def wrap(self, text: str, indent: int = 4, hang: int | None = None) -> list[str]:
        return textwrap.wrap(
            printable(text),
            self.width,
            initial_indent=" " * indent,
            subsequent_indent=" " * (indent if hang is None else hang),
            break_long_words=False,
            break_on_hyphens=False,
        )

    def labelled(self, label: str, colour: str | None, text: str) -> list[str]:
        first, *rest = self.wrap(f"{label} {text}", 0, 2)
        return [click.style(label, fg=colour, bold=True) + first.removeprefix(label), *rest]

    def head(self) -> list[str]:
        report, model = self.report, self.report.model
        facts = [count(model.node_count, "node"), f"stored in {model.stored_as or model.stored_precision}"]
        facts += [f"tolerance {report.tolerance:g}", f"audited in {report.duration_s:.1f} s"]
        confidence = verdict_confidence(report)
        colour = _WEAK if confidence == "weak" else _VERDICT_COLOURS[report.verdict]
        given = ", ".join(f"{key}={value}" for key, value in audit_facts(report).items())
        return [
            f"{printable(model.name)}: {', '.join(facts)}",
            *self.wrap(given, 2)[: None if self.verbose else 1],
            *self.labelled(qualified(report.verdict.upper(), confidence), colour, report.summary),
            *self.wrap(f"{report.basis} {SELF_COMPARED}" if report.self_compared else report.basis, 2),
            "",
        ]

    def tail(self) -> list[str]:
        lines = ["", *self.fixed_model()]
        left_out = [
            (sum(each.severity == "info" for each in self.report.findings), "harmless finding"),
            (sum(each.status == "refused" for each in self.report.rewrites), "refused rewrite"),
            (len(self.report.stress), "stress run"),
        ]
        if not self.verbose:
            also = ", ".join(count(number, noun) for number, noun in left_out if number)
            lines += self.wrap(f"{f'Not shown: {also}. ' if also else ''}--verbose shows everything.", 0)
        if gate := self.gate:
            label, colour = ("PASS", _GOOD) if gate.passed else ("FAIL", _BAD)
            if gate.passed and gate.confidence == "weak":
                label, colour = qualified(label, "weak"), _WEAK
            lines += self.labelled(label, colour, gate.summary)
            if self.policy_path:
                lines.append(f"  Policy: {printable(str(self.policy_path))}")
            if not gate.passed and gate.gate == "original" and self.report.verdict == "repaired":
                lines += self.wrap("If you ship the fixed model, judge that one with --gate fixed.", 2)
        return lines

    def fixed_model(self) -> list[str]:
        fixed, path = self.report.fixed, self.fixed_path
        lines: list[str] = []
        if fixed:
            state, colour = ("verified", _GOOD) if fixed.verified else ("NOT verified", _BAD)
            if fixed.verified and fixed.confidence == "weak":
                state, colour = qualified(state, "weak"), _WEAK
            lines = self.labelled(f"Fixed model {state}:", colour, describe_fixed(fixed, self.report))
            prices = [describe_price(fixed.price)] if fixed.price else []
            lines += [
                line for each in prices + describe_latencies(self.report) for line in self.wrap(each, 2)
            ]
            checks = fixed.checks if self.verbose else [each for each in fixed.checks if not each.passed][:2]
            for check in checks:
                lines += self.wrap(
                    f"{'passed' if check.passed else 'failed'} {check.name}: {check.detail}", 2, 4
                )
            if self.verbose:
                lines += [f"  in fp32: {printable(node)}" for node in fixed.fp32_nodes]
        if path and fixed and fixed.written:
            lines.append(f"  Saved as {printable(str(path))}")
        elif path:
            stale = "; the file there is an older one" if path.exists() else ""
            lines += self.wrap(f"No fixed model was saved as {path}{stale}.", 2)
        elif fixed and fixed.verified and not fixed.written:
            lines.append("  To save it, audit with --fixed OUT.onnx")
        return lines

    def remarks(self, remarks: list[Remark]) -> list[Entry]:
        """A sentence counts as the heading, so that it is never cut."""
        return [
            ["\n".join(self.wrap(first, 2, 4)), *(line for each in rest for line in self.wrap(each))]
            for first, *rest in remarks
        ]

    def confidence(self, standing: Standing) -> list[Entry]:
        entries = [
            [*self.wrap(each.reason, 2, 4), *self.wrap(f"To raise it: {each.remedy}")]
            for each in standing.doubts
        ]
        sentences = standing.proof_sentences()
        if self.verbose:
            sentences += [*standing.gap_sentences(), *(f"Domain: {phrase}" for phrase in self.report.domain)]
        return entries + [self.wrap(sentence, 2, 4) for sentence in sentences]

    def finding(self, finding: Finding) -> Entry:
        others = [node for node in finding.nodes if node != finding.node]
        node = click.style(printable(finding.node), fg=_SEVERITY_COLOURS[finding.severity], bold=True)
        facts = f"{finding.op_type}, {finding.kind}" + (f" on {finding.device}" if finding.device else "")
        entry = [f"  {node} ({printable(facts)})" + (f" and {len(others):,} more like it" if others else "")]
        entry += self.wrap(finding.message)
        if finding.remedy:
            entry += self.wrap(f"Remedy: {finding.remedy}")
        if self.verbose:
            entry += [f"    also {printable(other)}" for other in others]
            entry += [
                f"    {each.share:.0%} of the error from {printable(first_of(each.nodes))}"
                for each in finding.sources
            ]
            if finding.command and finding.reproducer:
                entry.append(f"    Reproduce in {finding.reproducer}: {printable(finding.command)}")
        return entry

    def runs(self) -> list[Entry]:
        """One row for each device and precision, with the two graphs side by side."""
        rows: dict[tuple[str, str, str], dict[str, Run]] = {}
        for run in self.report.runs:
            # A prediction with no numbers stands under the placement.
            if run.evidence == "predicted" and run.passed is None and not self.verbose:
                continue
            rows.setdefault((run.device, precision_of(run, self.report), evidence_of(run)), {})[run.graph] = (
                run
            )
        entries = [[f"  {'device':<21}{'original':<14}{'rewritten':<14}evidence"]]
        for (device, precision, evidence), pair in rows.items():
            cells = "".join(self.cell(pair.get(graph)) for graph in ("original", "rewritten"))
            entry = [f"  {printable(f'{device} {precision}'):<21}{cells}{printable(evidence)}"]
            notes = [run.note for run in pair.values() if run.note and (self.verbose or run.passed is None)]
            entry += [line for note in dict.fromkeys(notes) for line in self.wrap(note)]
            if self.verbose:
                entry += [line for run in pair.values() for line in self.outputs(run)]
            entries.append(entry)
        return entries

    @staticmethod
    def outputs(run: Run) -> list[str]:
        """A decoder's cache has dozens, so those that pass share a line."""
        folded = [output for output in run.outputs[_OUTPUTS_SHOWN:] if output.passed]
        lines = [
            f"    {run.graph} {printable(output.name)}: {figure(output.relative_l2)}, worst row "
            f"{figure(output.worst_row)}, {output.new_non_finite:,} new non-finite values"
            + (f"; {printable(output.failure)}" if output.failure else "")
            for output in run.outputs
            if output not in folded
        ]
        if folded:
            worst = figure(max(output.relative_l2 for output in folded))
            lines.append(f"    {run.graph}, {count(len(folded), 'more output')}: at most {worst}")
        return lines

    @staticmethod
    def cell(run: Run | None) -> str:
        text = f"{result_of(run) if run else '-':<14}"
        return click.style(text, fg=_BAD) if run and run.passed is False else text

    def placement(self) -> list[Entry]:
        """Graphs that are placed alike share an entry."""
        graphs: dict[tuple[str, str, tuple[str, ...]], list[str]] = {}
        for run in sorted(self.report.runs, key=lambda run: (run.evidence != "measured", run.device)):
            summary = run.placement_summary
            if not summary or (run.precision != self.report.precision and not self.verbose):
                continue
            fallbacks = [each for each in run.placement if each.fallback == "unintended"]
            outcome = (
                f"({run.evidence}): {math.floor(summary.gpu_node_share * 100)}% of nodes on the device, "
            )
            outcome += (
                count(len(fallbacks), "unintended CPU fallback")
                if fallbacks
                else "no unintended CPU fallback"
            )
            if summary.gpu_node_share == 1 and not fallbacks:
                outcome = f"({run.evidence}): every node on the device"
            key = f"{run.device} {run.precision}", outcome, tuple(self.fallbacks(fallbacks))
            graphs.setdefault(key, []).append(run.graph)
        return [
            [f"  {printable(device)}, {'both graphs' if names[1:] else names[0]} {outcome}", *details]
            for (device, outcome, details), names in graphs.items()
        ]

    def fallbacks(self, nodes: list[NodePlacement]) -> list[str]:
        if self.verbose:
            return [
                printable(f"    {each.node} ({each.op_type}): {each.reason or 'on the CPU'}")
                for each in nodes
            ]
        return [
            printable(f"    {op_type}: {first_of([each.node for each in nodes if each.op_type == op_type])}")
            for op_type, _ in Counter(each.op_type for each in nodes).most_common(2)
        ]

    def rewrites(self, status: str) -> list[Entry]:
        entries = []
        for rewrite in self.report.rewrites:
            if rewrite.status != status:
                continue
            heading = rewrite.rule + (f" at {first_of(rewrite.nodes)}" if rewrite.nodes else "")
            if rewrite.protects:
                heading += f", against {rewrite.protects}"
            entry = [f"  {printable(heading)}", *self.wrap(" ".join([rewrite.reason, *rewrite.warnings]))]
            if self.verbose:
                if rewrite.error_before is not None and rewrite.error_after is not None:
                    before, after = figure(rewrite.error_before), figure(rewrite.error_after)
                    entry.append(
                        f"    Error at these nodes, not at the outputs: {before} before, {after} after"
                    )
                entry += [f"    also {printable(node)}" for node in rewrite.nodes[1:]]
            entries.append(entry)
        return entries

    def stress(self) -> list[Entry]:
        return [
            self.wrap(
                f"{each.graph}, {each.variant}: {result_of(each)} "
                f"({each.evidence.replace('_', ' ')}). {each.description} {each.note or ''}",
                2,
                4,
            )
            for each in self.report.stress
        ]

    def gate_checks(self) -> list[Entry]:
        if not self.gate:
            return []
        checks = sorted(self.gate.checks, key=lambda check: check.status != "failed")
        # A plain failure of a finding or an output is on the screen already.
        explained = self.report.verdict != "safe" and self.gate.gate == "original"
        excused = any(check.excuse for check in checks)
        entries = [
            [f"  {check.status}: {printable(check.name)}", *self.wrap(check.excuse or check.message)]
            for check in checks
            if self.verbose
            or (
                check.status != "passed"
                and (excused or not explained or check.subject not in ("finding", "output"))
            )
        ]
        return entries + [self.wrap(note, 2, 4) for note in self.gate.notes]
