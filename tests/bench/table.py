"""Prints results as rows of Markdown, as docs/performance.md has them."""

from collections.abc import Callable

from measure import Cost


def figure(number: float) -> str:
    return f"{float(f'{number:.3g}'):g}"


def seconds(span: float) -> str:
    scale, unit = (1, "s") if span >= 0.1 else (1e3, "ms") if span >= 1e-4 else (1e6, "µs")
    return f"{figure(span * scale)} {unit}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:.0f} MB"


def percent(share: float) -> str:
    return f"{share:.2%}"


def shown(cost: Cost) -> str:
    return f"{seconds(cost.wall)} ({seconds(cost.cpu)}), {megabytes(cost.peak_bytes)}"


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def heading(title: str, *columns: str) -> None:
    columns = columns or ("Job", "Surety", "Beside", "Ratio", "Goal")
    print(f"\n### {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def verdict(goal: str, is_met: bool) -> str:
    return f"{goal}: {'met' if is_met else '**short**'}"


def ratio(job: str, ours: str, theirs: str, times: float, goal: float | None) -> None:
    row(job, ours, theirs, f"{times:.2f}×", verdict(f"{figure(goal)}×", times >= goal) if goal else "")


def beside(job: str, ours: Cost, peer: str, theirs: Cost, goal: float | None = None) -> None:
    ratio(job, shown(ours), f"{peer}: {shown(theirs)}", theirs.wall / ours.wall, goal)


def at_most(job: str, value: float, goal: float, unit: Callable[[float], str] = seconds, detail: str = "") -> None:
    row(job, detail or unit(value), "", "", verdict(unit(goal), value <= goal))


def within(job: str, cost: Cost, goal: float) -> None:
    at_most(job, cost.wall, goal, detail=shown(cost))


def note(job: str, value: str) -> None:
    row(job, value, "", "", "")
