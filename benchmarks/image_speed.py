"""Seconds to encode one view with Gemma 3's image tower, against transformers on the same threads.

The tower has its real size and random weights. gemlet reads them in 16 bits, as they are published; transformers gets
the same values in float32, with its fused attention. Both go from pixels to the decoder's embeddings, and take turns.
The ratio is the median of the rounds' own ratios, so that a drift in the machine's speed cancels out.

Random weights say little about accuracy. For trained ones, run `pytest tests/media -s -k siglip_in_16_bits`.
"""

import statistics
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import torch
import transformers

from gemlet.backends.native import NativeBackend
from gemlet.formats import open_checkpoint
from gemlet.media.encoder import Encoder, open_vision

SIDE = 896
TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "patch_size": 14}
# Of the 4B's decoder, only the width matters here.
DECODER = {"hidden_size": 2560, "vocab_size": 32, "num_hidden_layers": 1, "intermediate_size": 32, "head_dim": 32}


def random_model(layers: int, dtype: torch.dtype, folder: Path) -> torch.nn.Module:
    """Saved in `dtype`, and returned in float32."""
    tower = TOWER | {"num_hidden_layers": layers, "image_size": SIDE, "vision_use_head": False}
    config = transformers.Gemma3Config(text_config=DECODER, vision_config=tower, mm_tokens_per_image=256)
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration._from_config(config, attn_implementation="sdpa")
    model.eval().requires_grad_(False)
    model.model.multi_modal_projector.mm_input_projection_weight.normal_(0, 0.02)  # it starts as zeros
    transformers.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(folder)
    return model.float()


def main() -> None:
    parser = harness.parser(__doc__, "image_speed")
    parser.add_argument("--layers", type=harness.positive, default=27, help="default: %(default)s, as in Gemma 3")
    parser.add_argument("--rounds", type=harness.positive, default=3, help="default: %(default)s")
    parser.add_argument("--weights", choices=("bfloat16", "float16"), default="bfloat16", help="default: %(default)s")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    pixels = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8)

    with tempfile.TemporaryDirectory() as folder:
        reference = random_model(arguments.layers, getattr(torch, arguments.weights), Path(folder))
        checkpoint = open_checkpoint(Path(folder))
        backend = NativeBackend(checkpoint.spec, checkpoint.tensors, arguments.threads)
        view = Encoder(open_vision(checkpoint, progress=False), backend).span(pixels)

        @torch.inference_mode()
        def theirs() -> np.ndarray:
            scaled = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1
            return reference.model.get_image_features(pixel_values=scaled, return_dict=True).pooler_output[0].numpy()

        engines = {"gemlet": lambda: view.encode(lambda done, total: None), "transformers": theirs}
        seconds, results = {name: [] for name in engines}, {}
        for _ in range(arguments.rounds):
            for name, encode in engines.items():
                start = time.perf_counter()
                results[name] = encode()
                seconds[name].append(time.perf_counter() - start)
                harness.progress(f"{name}: {seconds[name][-1]:.2f} s")

    ours, expected = results.values()
    lengths = np.linalg.norm(expected, axis=1)
    error = float((np.linalg.norm(ours - expected, axis=1) / lengths).max())
    cosine = float((np.vecdot(ours, expected) / np.linalg.norm(ours, axis=1) / lengths).min())
    ratio = statistics.median(np.divide(seconds["transformers"], seconds["gemlet"]).tolist())
    settings = {"layers": arguments.layers, "weights": arguments.weights}
    compared = {"ratio": ratio, "error": error, "cosine": cosine}
    rows = [settings | {"engine": name, "seconds": times} | compared for name, times in seconds.items()]
    harness.save(arguments, rows, key=("engine", "layers", "weights"))
    harness.print_table(
        ["Engine", "Median", "Fastest", "Slowest"],
        [
            [name, *(harness.number(pick(times), 2, " s") for pick in (statistics.median, min, max))]
            for name, times in seconds.items()
        ],
    )
    print(f"\ngemlet ({backend.description}) is {ratio:.2f} times as fast. Its first round also reads its weights.")
    print(f"Embeddings differ by at most {error:.1e} of their length, and the worst cosine is {cosine:.6f}.")


if __name__ == "__main__":
    main()
