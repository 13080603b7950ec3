"""Results for people: tables, and the needle test's heat map."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from gemlet.evaluation.worker import Result
from gemlet.planning.sizes import format_size
from gemlet.plots import heat_maps


def perplexity_table(results: Sequence[Result]) -> str:
    def cells(result: Result) -> list[str]:
        scores, lengths = result.outcome.scores, result.outcome.lengths
        perplexity = _with_error(scores["perplexity"], scores["perplexity_error"], ",.2f")
        counts = [f"{count:,}" for count in (scores["chunks"], lengths["scored"], lengths["left_over"])]
        return [result.subject.label, perplexity, f"{scores['bits_per_byte']:.3f}", *counts, *_costs(result)[1:]]

    header = ["Model", "Perplexity", "Bits/byte", "Chunks", "Scored", "Left over", "Per chunk", "Peak memory"]
    return _table([header, *map(cells, results)])


def answers_table(results: Sequence[Result]) -> str:
    def cells(scores: Mapping[str, Any]) -> list[str]:
        figures = [(scores[name], scores[f"{name}_error"]) for name in ("exact_match", "f1")]
        return [f"{scores['rows']:,}", *(_with_error(100 * x, error and 100 * error, ".1f") for x, error in figures)]

    rows = [["Model", "Rows", "Exact match %", "F1 %", "First token", "Per row", "Peak memory"]]
    for result in results:
        scores = result.outcome.scores
        rows.append([result.subject.label, *cells(scores), *_costs(result)])
        for part in ("with_image", "without_image"):
            if part in scores:
                rows.append([f"  {part.replace('_', ' the ')}", *cells(scores[part]), "", "", ""])
        rows += [[f"  {name}", *cells(own), "", "", ""] for name, own in scores.get("fields", {}).items()]
    return _table(rows)


def needle_tables(results: Sequence[Result], lengths: Sequence[int], depths: Sequence[int]) -> str:
    tables = []
    for result in results:
        found = {place: f"{cell['found']}/{cell['trials']}" for place, cell in _cells(result).items()}
        rows = [[f"{depth}%", *(found.get((length, depth), "-") for length in lengths)] for depth in depths]
        tables.append(f"{result.subject.label}\n" + _table([["Depth", *(f"{x:,}" for x in lengths)], *rows]))
    totals = [[one.subject.label, f"{100 * one.outcome.scores['found']:.1f}", *_costs(one)] for one in results]
    return "\n\n".join([*tables, _table([["Model", "Found %", "First token", "Per key", "Peak memory"], *totals])])


def needle_plot(results: Sequence[Result], lengths: Sequence[int], depths: Sequence[int]) -> str:
    maps = {}
    for result in results:
        shares = {place: cell["found"] / cell["trials"] for place, cell in _cells(result).items()}
        maps[result.subject.label] = [[shares.get((length, depth)) for length in lengths] for depth in depths]
    columns, rows = [f"{length:,}" for length in lengths], [f"{depth}%" for depth in depths]
    return heat_maps(maps, columns, rows, "Pass keys found", "Length in tokens", "Depth")


def _cells(result: Result) -> dict[tuple[int, int], Mapping[str, int]]:
    return {(cell["length"], cell["depth"]): cell for cell in result.outcome.scores["cells"]}


def _costs(result: Result) -> list[str]:
    times = result.outcome.first_token_seconds or 0.0, result.outcome.seconds_per_item
    shown = [f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms" for seconds in times]
    shown[0] = "-" if result.outcome.first_token_seconds is None else shown[0]
    return [*shown, format_size(result.peak_memory_bytes)]


def _with_error(value: float, error: float | None, form: str) -> str:
    """Rows that all score alike have an error of 0, which says nothing about other rows."""
    return f"{value:{form}}" + (f" ± {error:{form}}" if error else "")


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *cells in rows:
        figures = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        lines.append("  ".join([name + " " * (widths[0] - cell_len(name)), *figures]).rstrip())
    return "\n".join(lines)
