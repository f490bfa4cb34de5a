"""A replay in the terminal: what the step was, where it went wrong, and what to do."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from steadyrun._check import BadInput, BadModule, Comparison, Report, Samples, listing
from steadyrun._secrets import hide
from steadyrun._wording import abridged
from steadyrun.cli._check_display import Line, print_lines
from steadyrun.cli._output import console, say, table, text

_MOST_SAMPLES, _MOST_BATCHES, _MOST_GRADIENTS = 256, 32, 5


def show(report: Report) -> None:
    out = console()
    epoch = "" if report.epoch is None else f", in epoch {report.epoch},"
    is_fine = (report.finite or report.overflow) and not report.raised
    heading = f"Step {report.step}{epoch} {_verdict(report)}"
    out.print(text(heading, "bold" if is_fine else "bold red"), end="\n\n")
    print_lines(out, [*_data(report), *_model(report), *_history(report.history)])

    if report.gradients:
        columns = [f"step {n}" for n in (report.step, report.step_before) if n is not None]
        norms = table("Largest gradient norms", *columns, right=tuple(columns))
        for one in report.gradients[:_MOST_GRADIENTS]:
            cells = [_number(one.norm), _number(one.before)][: len(columns)]
            norms.add_row(text(one.name), *map(text, cells))
        out.print()
        out.print(norms)

    notes = [("Warning", warning, "yellow") for warning in report.warnings]
    notes += [("Saved", f"the batch, as {report.batch_file}", "green")] if report.batch_file else []
    if notes:
        out.print()
        print_lines(out, notes)
    if report.diverged_at not in (None, report.step):
        out.print()
        say(f"It began earlier. Replay with --step {report.diverged_at}.")
    if report.rollback:
        purpose = (
            "If this step did harm, leave its batches out" if is_fine else "Leave its batches out"
        )
        out.print()
        say(f"{purpose}, and then run the training command again:")
        out.print(text(f"  {hide(report.rollback)}", "bold cyan"), soft_wrap=True)


def _verdict(report: Report) -> str:
    if report.raised:
        return "ends with an exception."
    if report.overflow:
        return "is no divergence: its gradients overflowed, and the GradScaler skipped it."
    return "is finite." if report.finite else "is not finite."


def _data(report: Report) -> Iterator[Line]:
    for number, one in enumerate(report.samples[:_MOST_BATCHES]):
        yield "" if number else "Samples", f"{_place(report, one)}: {_samples(one)}", "cyan"
    if (more := len(report.samples) - _MOST_BATCHES) > 0:
        yield "", f"and {more} more batches, which --json lists", "cyan"
    for number, bad in enumerate(report.bad_inputs[:_MOST_BATCHES]):
        yield "" if number else "Batch", f"{_place(report, bad)}: {_input(bad)}", "red"
    if report.samples and not report.bad_inputs:
        yield "Batch", "finite", "green"


def _place(report: Report, one: Samples | BadInput) -> str:
    place = f"rank {one.rank}"
    place += f", batch {one.batch}" * any(other.batch for other in report.samples)
    return place + f", loader {one.loader}" * any(other.loader for other in report.samples)


def _samples(one: Samples) -> str:
    if one.positions is not None:
        return f"stream positions {_listed(one.positions)}"
    whole = one.whole_dataset_indices
    beneath = f" of a Subset; in the whole dataset, {_listed(whole)}" if whole else ""
    return f"indices {_listed(one.indices or [])}{beneath}"


def _input(bad: BadInput) -> str:
    if bad.samples:
        where = f" in sample{'s' * (len(bad.samples) > 1)} {_listed(bad.samples)}"
    else:
        where = f" at {_listed(bad.rows)} along its first dimension" if bad.rows else ""
    return f"{bad.part} holds {bad.value}{where}"


def _listed(items: Sequence[object]) -> str:
    return abridged(items, _MOST_SAMPLES)


def _model(report: Report) -> Iterator[Line]:
    if report.module is not None:
        yield "First module", _module(report.module, report.ranks), "red"
    elif not (report.finite or report.overflow):
        yield "First module", "none: no module's output or gradient shows it", "dim"
    if report.raised:
        yield "Exception", report.raised, "red"
    if report.bad_weights is not None:
        yield "Weights", f"{report.bad_weights} is not finite after the step", "red"
    if report.logged:
        worst_first = sorted(report.logged.items(), key=lambda item: math.isfinite(item[1]))
        yield "Logged", listing(f"{key}={_number(value)}" for key, value in worst_first), "cyan"


def _module(bad: BadModule, ranks: int) -> str:
    who = bad.name or "code outside the modules"
    who += f" ({bad.type})" * (bad.type != bad.name) + f", on rank {bad.rank}" * (ranks > 1)
    if bad.what == "output":
        entry = "Its input was not finite either." if bad.came_in else "Its input was finite."
        return f"{who}: its output holds {bad.value}. {entry}"
    origin = "It came in from the loss, beginning" if bad.came_in else "It began"
    return f"{who}: its gradient holds {bad.value}. {origin} in {bad.operation}."


def _history(history: Comparison) -> Iterator[Line]:
    if (first := history.difference) is not None:
        what = f"{first.key} is {first.replayed!r}, and the run logged {first.recorded!r}"
        if first.key is None:
            what = "the run's weights were not finite by then, and the replay's are"
        yield "History", f"DIFFERS, first at step {first.step}: {what}.", "bold red"
        yield from (("", cause, "") for cause in history.causes)
    elif history.matches:
        steps = f"steps {history.first_step} to {history.last_step}"
        steps = f"step {history.last_step}" if history.first_step == history.last_step else steps
        yield "History", f"matches, in {steps}", "green"
    else:
        yield "History", "has no values of these steps to compare", "yellow"
    if history.not_compared:
        keys = listing(history.not_compared)
        yield "Not compared", f"{keys}: two replays trained alike and logged other values", "dim"


def _number(value: float | None) -> str:
    return "-" if value is None else "NaN" if math.isnan(value) else f"{value:.6g}"
