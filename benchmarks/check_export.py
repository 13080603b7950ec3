"""Runs llama.cpp's programs on what `gemlet convert` writes. Needs the test extra, and ends with 1 if a check fails.

layouts    tiny random models of every layout, in every type: llama.cpp's log-probabilities against transformers'
tuned      a tiny Gemma 2 with only tokenizer.json, tuned by PEFT, merged and exported: ids and log-probabilities
ids        real vocabularies, each taken through a folder with only tokenizer.json: ids, BOS and stop tokens
quantise   a real model in each type, by gemlet and by llama-quantize: tensor types, size and KL
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
from harness import Llama, empty_home, parser, print_table, run

from gemlet.conversion import agreement, write_model
from gemlet.conversion.recipes import FLOATS, QUANTISED
from gemlet.conversion.source import Source
from gemlet.formats import open_checkpoint
from gemlet.formats.gguf.container import read_gguf
from gemlet.model.adapter import Adapter
from gemlet.tokenizer import load_tokenizer
from gemlet.tokenizer.gguf import gguf_vocabulary
from gemlet.tokenizer.hf import tokenizer_files
from gemlet.tokenizer.loader import read_vocabulary
from gemlet.tokenizer.terms import place_terms

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.backends.steps import log_softmax
from tests.conversion.helpers import IDS, TEXT, load_reference, tokenizer, train, with_tokenizer
from tests.conversion.test_vocabularies import texts
from tests.tiny import LAYOUTS, VOCAB, Tiny, build, build_smooth, logits_of

Row = list[object]  # its last cell says whether it passed

# Of llama.cpp from transformers, both on the weights that were written. Only with f32 are activations not rounded.
MOST_KL = {"f32": 1e-5} | dict.fromkeys(("bf16", *QUANTISED), 0.005)
# llama.cpp fixes these sizes of Gemma 3n, whatever a file says.
GEMMA3N = {
    "num_hidden_layers": 25,
    "num_kv_shared_layers": 5,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 5,
    "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 15,
    "hidden_size_per_layer_input": 256,
    "laurel_rank": 64,
}
# It also takes the last layer with keys of its own to be a global one, as it is in the real models.
CHANGES = {
    "mistral": {"sliding_window": None},  # llama.cpp gives it none
    "gemma3n": GEMMA3N,
    "gemma4-e": {
        "layer_types": [f"{kind}_attention" for kind in ["sliding"] * 3 + ["full", "sliding", "sliding", "full"]]
    },
}


def runnable(layout: str):
    model = build(layout, **CHANGES[layout]) if layout in CHANGES else build_smooth(layout)
    for name, weight in model.named_parameters():
        # So many random layers at full strength would turn a rounding error into other logits.
        if layout == "gemma3n" and (".post_" in name or name.endswith("_coefs.weight")):
            weight.mul_(0.3)
    return model


def logprobs(llama: Llama, ids: list[int]) -> tuple[np.ndarray, list[int]]:
    """After each fourth token of `ids`, and the ids of `TEXT`."""
    found = np.full((len(ids[3::4]), VOCAB), -np.inf)
    letter = tokenizer().convert_tokens_to_ids("x")  # a reply that ends inside a character has no probabilities
    with llama.server(256, "off", "-ctk", "f32", "-ctv", "f32") as server:
        for row, end in zip(found, range(4, len(ids) + 1, 4), strict=True):
            options = {"n_predict": 1, "n_probs": VOCAB, "cache_prompt": False, "logit_bias": [[letter, 1000]]}
            reply = server.post("/completion", prompt=ids[:end], **options)
            for entry in reply["completion_probabilities"][0]["top_logprobs"]:
                row[entry["id"]] = entry["logprob"]
        return found, server.post("/tokenize", content=TEXT, add_special=True)["tokens"]


def judged(llama: Llama, reference, ids: list[int], kind: str) -> Row:
    found, tokens = logprobs(llama, ids)
    # llama.cpp's sparse gates in Gemma 3n divide the variance by n - 1.
    with patch("torch.std", lambda x, unbiased, **options: x.std(unbiased=True, **options)):
        expected = log_softmax(logits_of(reference, ids)[3::4].astype(np.float64))
    kl, same = (np.exp(expected) * (expected - found)).sum(axis=1).mean(), tokens == tokenizer().encode(TEXT)
    return [kind, same, f"{kl:.1e}", f"{np.abs(expected - found).max():.1e}", same and abs(kl) < MOST_KL[kind]]


def layouts(llama: Llama, scratch: Path, models: list[Path]) -> Iterator[Row]:
    yield ["Layout", "Type", "Same ids", "Mean KL", "Greatest difference", "Passed"]
    for layout in [str(name) for name in models] or LAYOUTS:
        model = runnable(layout)
        checkpoint = open_checkpoint(with_tokenizer(Tiny(scratch), model, layout))
        for kind in ("f32", "bf16", *QUANTISED):
            folder = scratch / f"{layout}-{kind}"
            write_model(checkpoint, folder / "model.gguf", kind)
            reference = model
            if kind != "f32":
                (folder / "mmproj-model.gguf").unlink(missing_ok=True)
                write_model(open_checkpoint(folder / "model.gguf"), folder / "back", "f32")
                reference = load_reference(folder / "back")
            yield [layout, *judged(llama._replace(model=folder / "model.gguf"), reference, IDS, kind)]


def tuned(llama: Llama, scratch: Path, models: list[Path]) -> Iterator[Row]:
    yield ["Type", "Same ids", "Mean KL", "Greatest difference", "Passed"]
    model = build("gemma2")
    source = with_tokenizer(Tiny(scratch), model, "base")
    merged = train(model, scratch / "adapter")
    for kind in FLOATS:
        out = scratch / f"{kind}.gguf"
        run([sys.executable, "-m", "gemlet", "convert", source, out, "--adapter", scratch / "adapter", "--type", kind])
        yield judged(llama._replace(model=out), merged, tokenizer().encode(TEXT), kind)


def ids(llama: Llama, scratch: Path, models: list[Path]) -> Iterator[Row]:
    yield ["Vocabulary", "Tokens", "Same ids and BOS", "gemlet stops at", "llama.cpp also at", "Passed"]
    for index, path in enumerate(models):
        family = "llama" if path.is_dir() else read_gguf(path).metadata["general.architecture"]
        if path.is_dir():
            vocabulary = read_vocabulary(open_checkpoint(path))
        else:
            vocabulary = gguf_vocabulary(path, read_gguf(path).metadata, gemma=family != "llama")
        model = build("gemma4-dense" if family == "gemma4" else family, vocab_size=len(vocabulary.names))
        model.config.eos_token_id = model.generation_config.eos_token_id = vocabulary.eos_id
        folder = Tiny(scratch).save(model.half(), str(index))
        (folder / "tokenizer.json").write_bytes(tokenizer_files(vocabulary)["tokenizer.json"])
        checkpoint, out = open_checkpoint(folder), scratch / f"{index}.gguf"
        adapter = Adapter({}, terms={} if family == "llama" else place_terms(checkpoint, ["credit card", "违约金"]))
        write_model(checkpoint, out, adapter=adapter)

        ours, text = load_tokenizer(checkpoint, adapter), "".join(texts()) + " A credit card, 支付违约金。"
        (scratch / "text").write_text(text)
        options = ["-m", out, "-f", scratch / "text", "--ids", "--no-escape", "--no-parse-special", "--verbose"]
        done = subprocess.run([llama.folder / "llama-tokenize", *options], capture_output=True, check=True)
        expected = ours.encode_prompt(text)
        same = done.stdout.decode().strip().splitlines()[-1] == str(expected)
        stops = {int(token) for token in re.findall(rb"EOG token += (\d+)", done.stderr)}
        names = [" ".join(map(ours.name, sorted(tokens))) for tokens in (ours.stop_ids, stops - ours.stop_ids)]
        yield [path.name, len(expected), same, *names, same and ours.stop_ids <= stops]


def quantise(llama: Llama, scratch: Path, models: list[Path]) -> Iterator[Row]:
    yield ["Model", "Type", "Mean KL", "llama-quantize's", "Same top", "llama-quantize's", "Same types"]
    for path in models:
        source, ours, theirs = (scratch / f"{name}.gguf" for name in ("source", "ours", "theirs"))
        write_model(open_checkpoint(path), source, "bf16")
        checkpoint = open_checkpoint(source)
        passages = agreement.passages(checkpoint, load_tokenizer(checkpoint), None)

        def subject(model: Path, passages: list[list[int]] = passages):
            return Source(open_checkpoint(model)), agreement.hidden_states(model, None, passages, llama.threads, _pass)

        before = subject(source)
        for kind in reversed(QUANTISED):
            write_model(checkpoint, ours, kind, threads=llama.threads)
            run([llama.folder / "llama-quantize", source, theirs, kind.upper(), llama.threads])
            found = [agreement.compare(before, subject(model), _pass) for model in (ours, theirs)]
            types = [{name: t.type for name, t in read_gguf(model).tensors.items()} for model in (ours, theirs)]
            figures = [f"{each.mean_kl:.4f}" for each in found] + [f"{each.same_top:.1%}" for each in found]
            yield [path.name, kind, *figures, types[0] == types[1]]


def _pass(share: float) -> None:
    pass


def main() -> int:
    checks = {check.__name__: check for check in (layouts, tuned, ids, quantise)}
    options = parser(__doc__, "check_export")
    options.add_argument("llama", type=Path, help="the folder of llama.cpp's programs")
    options.add_argument("check", choices=checks)
    options.add_argument(
        "models", type=Path, nargs="*", help="paths (for ids, a vocabulary's GGUF will do), or layouts"
    )
    arguments = options.parse_args()
    with empty_home(), tempfile.TemporaryDirectory() as scratch:
        llama, rows = Llama(arguments.llama, Path(), arguments.threads), []
        for row in checks[arguments.check](llama, Path(scratch), arguments.models):
            print(*row, file=sys.stderr, flush=True)
            rows.append(row)
    print_table(rows[0], rows[1:])
    return int(not all(row[-1] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
