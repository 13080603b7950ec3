"""A plan as lines of text, for a terminal of 80 columns."""

from collections.abc import Iterator
from typing import Any

from gemlet.planning.sizes import format_size

Report = dict[str, Any]  # from `make_report`

_LAYERS_IN_A_LINE = 64
_BAR = 30
_EXTRAS = {
    "Head shortlist": "shortlist",
    "Assistant": "assistant",
    "Adapters": "adapter",
    "Image encoder": "image_encoder",
}


def render(report: Report) -> str:
    return "\n\n".join("\n".join(section(report)) for section in (_pattern, _memory, _savings, _chart, _verdict))


def _pattern(report: Report) -> Iterator[str]:
    total, active, layers = report["parameters"], report["active_parameters"], report["layers"]
    yield f"{_count(total)} parameters, {_count(active) if active < total else 'all'} active for each token"
    yield ""
    shares = any(layer["kv_source"] != index for index, layer in enumerate(layers))
    for start in range(0, len(layers), _LAYERS_IN_A_LINE):
        line = list(enumerate(layers))[start : start + _LAYERS_IN_A_LINE]
        label = "" if start else f"{len(layers)} layers"
        yield f"{label:12}" + "".join("▂" if x["window"] else "█" for _, x in line)
        if shares:
            yield " " * 12 + "".join("^" if x["kv_source"] != index else " " for index, x in line).rstrip()
    legend = [{"local": "▂ local", "global": "█ global"}[kind] for kind in report["kv"]]
    if shares:
        legend.append("^ reads an earlier layer's KV")
    yield " " * 12 + "   ".join(legend)


def _memory(report: Report) -> Iterator[str]:
    def row(label: str, size: int, detail: str = "") -> str:
        return f"  {label:16}{format_size(size):>10}   {detail}".rstrip()

    streams = f" in each of {report['streams']} streams" if report["streams"] > 1 else ""
    cards = report.get("cards", [])
    title = "GPU memory" if cards else "Memory"
    yield f"{title} at {report['context']:,} tokens{streams}, with {report['kv_type']} keys and values"
    left = f"; {format_size(report['on_disk_bytes'])} of tables stay on disk" if report["on_disk_bytes"] else ""
    yield row("Weights", report["weight_bytes"], f"mostly {report['weight_type']}{left}")
    for label, key in _EXTRAS.items():
        if size := report[f"{key}_bytes"]:
            yield row(label, size)
    for name, kind in report["kv"].items():
        heads = " or ".join(f"{count} head{'s' if count > 1 else ''} of {size}" for count, size in kind["heads"])
        layers = f"{kind['owners']} of {kind['layers']}" if kind["owners"] < kind["layers"] else kind["layers"]
        window = f", window {kind['window']:,}" if kind["window"] else ""
        yield row(f"{name.title()} KV pages", kind["page_bytes"], f"{layers} layers, {heads}{window}")
    budget = format_size(report["prefix_store_budget_bytes"])
    use = f"up to {budget} while there is room" if cards else f"up to {budget} as more prompts are read"
    yield row("Prefix store", report["prefix_store_bytes"], use)
    yield row("Workspace", report["workspace_bytes"])
    yield row("Runtime", report["runtime_bytes"], "the CUDA context" if cards else "Python and the tokenizer")
    yield row("Total", report["total_bytes"])
    if len(cards) > 1:
        for card in cards:
            detail = f"of {format_size(card['memory_bytes'])}, with {card['layers']} of the layers"
            yield row(f"  on {card['device']}", card["total_bytes"], detail)


def _savings(report: Report) -> Iterator[str]:
    kv = report["kv_bytes"]
    yield f"Keys and values that attention reads: {format_size(kv)}"
    for key, case in (("kv_bytes_all_global", "if every layer were global"), ("kv_bytes_unshared", "without sharing")):
        if report[key] > kv:
            yield f"  {format_size(report[key])} {case}: {1 - kv / report[key]:.0%} saved"
    if report["image_tokens"]:
        yield f"  images: {report['image_tokens']:,} of the tokens, and up to {format_size(report['image_kv_bytes'])}"


def _chart(report: Report) -> Iterator[str]:
    points, fixed = report["by_context"], report["total_bytes"] - report["kv_page_bytes"] - report["prefix_store_bytes"]
    scale = _BAR / points[-1]["total_bytes"]
    yield f"{'Context':>11}  {'█ fixed  ▒ KV and prefix store':{_BAR}}{'Total':>11}{'KV':>11}{'All-global':>12}"
    for point in points:
        bar = ("█" * round(fixed * scale)).ljust(round(point["total_bytes"] * scale), "▒")
        chosen = ">" if point["context"] == report["context"] else ""
        over = "" if _fits(point, report) else "!"
        total, kv, all_global = (format_size(point[key]) for key in ("total_bytes", "kv_bytes", "kv_bytes_all_global"))
        yield f"{chosen:1}{point['context']:10,}  {bar:{_BAR}}{total:>11}{over:1}{kv:>10}{all_global:>12}"
    if not _fits(points[-1], report):
        verdict = "does not fit in" if "cards" in report else "more than"
        yield f"{'':13}! {verdict} {format_size(report['memory_bytes'])}"


def _fits(point: Report, report: Report) -> bool:
    return bool(point.get("fits", point["total_bytes"] <= report["memory_bytes"]))


def _verdict(report: Report) -> Iterator[str]:
    memory, longest = format_size(report["memory_bytes"]), report["longest_context"]
    if not longest:
        yield f"The model does not fit in {memory} at any context."
        return
    verdict = "fits" if report["fits"] else "does not fit"
    limit = " (the model's limit)" if longest == report["model_context"] else ""
    yield f"A context of {report['context']:,} tokens {verdict} in {memory}."
    yield f"The longest that fits is {longest:,}{limit}."


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:,.2f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
