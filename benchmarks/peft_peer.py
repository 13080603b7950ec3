"""The peer of banking77.py: LoRA with transformers and PEFT in float32, as their manuals do it. It uses no gemlet.

Rows are JSON Lines with `prompt` and `reply`, both as token ids, so that both sides read the same tokens.
"""

import argparse
import json
from pathlib import Path

import peft
import torch
import transformers

PAD, EOS, IGNORED = 0, 1, -100


def unpack(arguments: argparse.Namespace) -> None:
    """Done apart, so that the peer's time and memory do not include decoding the GGUF file."""
    source = arguments.model
    model = transformers.AutoModelForCausalLM.from_pretrained(source.parent, gguf_file=source.name, dtype=torch.float32)
    # transformers will not save a model that it read from GGUF, so its weights go into a new one.
    vars(model.config).pop("quantization_config", None)
    plain = transformers.AutoModelForCausalLM.from_config(model.config)
    plain.load_state_dict(model.state_dict())
    plain.save_pretrained(arguments.out)


def train(arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    rows = _rows(arguments.rows)
    config = peft.LoraConfig(r=16, lora_alpha=96, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(_base(arguments.model), config).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=5e-4, weight_decay=0.0, fused=True)
    steps = -(-len(rows) // 8)
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, round(0.05 * steps), steps)
    for first in range(0, len(rows), 8):
        batch = rows[first : first + 8]
        ids = _padded([row["prompt"] + row["reply"] for row in batch], PAD, "right")
        labels = _padded([[IGNORED] * len(row["prompt"]) + row["reply"] for row in batch], IGNORED, "right")
        model(input_ids=ids, attention_mask=ids != PAD, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.save_pretrained(arguments.out)


def score(arguments: argparse.Namespace) -> None:
    """Greedy replies of the adapter in `out`, which may be gemlet's."""
    rows = sorted(_rows(arguments.rows), key=lambda row: len(row["prompt"]))
    model = peft.PeftModel.from_pretrained(_base(arguments.model), arguments.out).merge_and_unload().eval()
    right = 0
    for first in range(0, len(rows), 50):
        batch = rows[first : first + 50]
        ids = _padded([row["prompt"] for row in batch], PAD, "left")
        most = max(len(row["reply"]) for row in batch)
        settings = {"max_new_tokens": most, "do_sample": False, "eos_token_id": EOS, "pad_token_id": PAD}
        replies = model.generate(input_ids=ids, attention_mask=ids != PAD, **settings)[:, ids.shape[1] :].tolist()
        right += sum(reply[: len(row["reply"])] == row["reply"] for reply, row in zip(replies, batch, strict=True))
    print(json.dumps({"exact_match": right / len(rows)}))


def _base(folder: Path) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def _rows(path: Path) -> list[dict[str, list[int]]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _padded(rows: list[list[int]], value: int, side: str) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value, side)


if __name__ == "__main__":
    jobs = {"unpack": unpack, "train": train, "score": score}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    jobs[given.job](given)
