"""Output of `print_result`. Model and candidate text is indented, so it cannot be mistaken for a heading."""

import json
import os
import textwrap

import click

from ...kernel.names import SPEC_LAYER
from ..common.formatting import escape_control_characters, format_dollars, format_number, format_score
from ..reporting.show import CandidateLine, CandidateView, FrozenCheck, GenerationView, StepView, Trial
from .output import print_result

DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
MAX_TOOL_NAME_CHARACTERS = 40


def print_generation(view: GenerationView) -> None:
    _print_heading(f"Generation {view.generation} on {view.branch}: {view.outcome or 'still open'}")
    _print_fields(
        layer=view.layer,
        reason=view.reason,
        began_from=view.base_commit and view.base_commit[:8],
        promoted=view.commit and view.commit[:8],
        reverted_by=view.rollback_commit and view.rollback_commit[:8],
        took=None if view.seconds is None else f"{view.seconds:.1f} s",
        cost=f"{format_dollars(view.usd)}, {view.tokens:,} tokens",
    )
    header = f"{'id':>7} {'parent':>7}  {'outcome':<20}{'public':>14}  result, or else the requested strategy"
    _print_block("Candidates", "\n".join([header, *map(_format_candidate_row, view.candidates)]))
    _print_block("Review", view.review)
    if view.best and view.diff != view.best.diff and view.layer != SPEC_LAYER:
        _print_block("Promoted change", view.diff, is_diff=True)
    if view.best:
        print_result()
        print_candidate(view.best, include_details=False)
        if view.best.calls:
            print_result(f"\n`ratchet show --candidate {view.best.candidate}` adds the prompts and replies.")


def print_candidate(view: CandidateView, include_details: bool = True) -> None:
    _print_heading(f"Candidate {view.candidate}: {_describe_outcome(view)}")
    case_scores = [format_score(score, bool(view.speedup)) for score in view.scores[:20]]
    cases = f" ({', '.join(case_scores)})" if len(case_scores) > 1 else ""
    _print_fields(
        generation=None if view.generation is None else f"{view.generation} on {view.branch}",
        parent=view.parent,
        model=view.model,
        strategy=view.strategy,
        summary=view.note,
        gates=", ".join(f"{name} {status}" for name, status in view.gates.items()),
        reason=view.reason,
        public_score=None
        if view.public_score is None
        else format_score(view.public_score, bool(view.speedup)) + cases,
        metrics=", ".join(f"{name} {format_number(value)}" for name, value in view.metrics.items()),
        cost=f"{format_dollars(view.usd)}, {view.tokens:,} tokens",
    )
    if view.trial:
        _print_trial(view.trial)
    _print_block("Checks", "\n".join(_format_check(check, include_details) for check in view.checks))
    _print_block("Feedback", view.feedback)
    _print_block("Output", view.output)
    _print_block(
        "Change from its parent" if view.parent else "Change" if view.layer == SPEC_LAYER else "Files",
        view.diff,
        is_diff=True,
    )
    if include_details:
        _print_calls(view)


def _print_calls(view: CandidateView) -> None:
    """A conversation's replies are printed as its steps, each with its tool calls."""
    steps = enumerate(view.steps, 1)
    has_printed_prompt = False
    for call in view.calls:
        call_label = f"{call.purpose}, {call.version or call.model}"
        if not (call.step and has_printed_prompt):
            _print_block(f"Prompt ({call_label})", call.prompt)
        has_printed_prompt |= bool(call.step)
        cost_label = f"{call_label}, {format_dollars(call.usd)}"
        if call.step and call.reply is not None:
            _print_step(*next(steps), cost_label)
        else:
            _print_block(f"Reply ({cost_label})", call.reply or f"({call.state})")


def _print_step(number: int, step: StepView, cost_label: str) -> None:
    _print_block(f"Notice before step {number}", step.notice)
    _print_block(f"Step {number} ({cost_label})", step.text.strip() or "(no text)")
    for call in step.tool_calls:
        name = _collapse_whitespace(call.name)[:MAX_TOOL_NAME_CHARACTERS]
        _print_block(f"Step {number}: call of {name}", _format_arguments(call.arguments) or "(no arguments)")
        result = "(not run)" if call.result is None else call.result
        _print_block(f"Step {number}: {'error' if call.is_error else 'result'} of {name}", result)


def _format_arguments(arguments: str) -> str:
    """Show each text argument unescaped, or `arguments` as they are unless they form a JSON object."""
    try:
        values = json.loads(arguments).items()
    except (ValueError, RecursionError, AttributeError):
        return arguments
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in values}
    return "\n".join(
        f"{name}:\n{textwrap.indent(text.rstrip(), '  ')}" if "\n" in text else f"{name}: {text}"
        for name, text in texts.items()
    )


def _describe_outcome(view: CandidateView) -> str:
    """Generation 0 holds programs that were scored but never proposed, so `rejected` does not describe them."""
    if view.generation == 0 and not view.failed_at:
        return "an archived program, scored again" if view.parent else "the initial program of a run"
    return view.outcome or "not screened yet"


def _print_trial(trial: Trial) -> None:
    _print_fields(trial=trial.verdict.replace("_", " "))
    if evidence := trial.evidence:
        scores = (
            f"{evidence.challenger}, against the champion's {evidence.champion}"
            if evidence.challenger
            else None
        )
        _print_fields(evidence=evidence.reason, holdout=scores)
        _print_block("Output in the trial", evidence.output)


def _format_check(check: FrozenCheck, include_commands: bool) -> str:
    commands = [json.dumps(command, ensure_ascii=False) for command in check.commands if include_commands]
    return "\n        ".join(
        [f"{'passed' if check.passed else 'failed'}  {_collapse_whitespace(check.name)}", *commands]
    )


def _format_candidate_row(line: CandidateLine) -> str:
    description = f"{line.failed_at}: {line.reason}" if line.failed_at else line.reason or line.strategy
    score = "" if line.public_score is None else format_score(line.public_score, bool(line.speedup))
    summary = _collapse_whitespace(description)[:60]
    return f"{line.candidate:>7} {line.parent or '':>7}  {line.outcome or '':<20}{score:>14}  {summary}"


def _print_fields(**fields: object) -> None:
    for name, value in fields.items():
        if value:
            print_result(f"  {name.replace('_', ' '):<14}{_collapse_whitespace(str(value))}")


def _print_block(title: str, text: str | None, is_diff: bool = False) -> None:
    if not text:
        return
    print_result()
    _print_heading(title)
    lines = escape_control_characters(text).rstrip("\n").split("\n")
    coloured = (_apply_style(line, fg=DIFF_COLOURS.get(line[:1])) for line in lines) if is_diff else lines
    click.echo("\n".join(f"  {line}" for line in coloured))


def _print_heading(text: str) -> None:
    click.echo(_apply_style(escape_control_characters(_collapse_whitespace(text)), bold=True))


def _apply_style(text: str, fg: str | None = None, bold: bool | None = None) -> str:
    """Style `text` unless NO_COLOR is set. click strips the styles if the output is not a terminal."""
    return text if os.environ.get("NO_COLOR") else click.style(text, fg=fg, bold=bold)


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())
