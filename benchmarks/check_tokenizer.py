"""Compare gemlet's token ids with llama.cpp's on whole text files.

python benchmarks/check_tokenizer.py --llama-tokenize BIN --gguf MODEL.gguf [--gguf ...] TEXT...
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from gemlet.formats.gguf.container import read_gguf
from gemlet.tokenizer import Tokenizer
from gemlet.tokenizer.gguf import gguf_vocabulary


def load(path: Path) -> Tokenizer:
    """From the header alone, so that files with a vocabulary and no weights will do."""
    metadata = read_gguf(path).metadata
    vocabulary = gguf_vocabulary(path, metadata, gemma=metadata["general.architecture"].startswith("gemma"))
    if vocabulary is None:
        sys.exit(f"{path} has no vocabulary.")
    return Tokenizer(vocabulary)


def llama_ids(binary: Path, model: Path, text: Path) -> list[int]:
    # Without --no-escape it would read a backslash and an "n" in the file as a newline.
    options = ["--ids", "--no-bos", "--no-parse-special", "--no-escape", "--log-disable"]
    done = subprocess.run([binary, "-m", model, "-f", text, *options], capture_output=True, check=True)
    return list(json.loads(done.stdout))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-tokenize", type=Path, required=True)
    parser.add_argument("--gguf", type=Path, action="append", required=True)
    parser.add_argument("texts", type=Path, nargs="+")
    arguments = parser.parse_args()

    failed = False
    for model in arguments.gguf:
        start = time.process_time()
        tokenizer = load(model)
        print(f"{model.name}: loaded in {time.process_time() - start:.2f} s of CPU time")
        for path in arguments.texts:
            text = path.read_bytes().decode()
            start = time.process_time()
            ours = tokenizer.encode(text)
            seconds = time.process_time() - start
            theirs = llama_ids(arguments.llama_tokenize, model, path)
            if ours != theirs:
                pairs = enumerate(zip(ours, theirs, strict=False))
                at = next((index for index, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
                verdict = f"DIFFERENT from token {at}: {ours[at : at + 8]} against {theirs[at : at + 8]}"
            else:
                verdict = "equal" if tokenizer.decode(ours) == text else "NO ROUND TRIP"
            failed |= verdict != "equal"
            print(f"  {path.name}: {len(ours):,} tokens in {seconds:.2f} s, {verdict}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
