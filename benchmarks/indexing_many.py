"""CPU seconds for `search` and `ask` to reach their passages among many small files, once the index is warm.

python benchmarks/indexing_many.py MODEL TEXT --embedders none multilingual-minilm embeddinggemma-2

Each file has three sentences of TEXT. They are drawn from a pool, and while the index is built each is embedded only
once, which shortens the wait and changes nothing in the index's size. A time covers a whole process. For `ask` that
includes loading MODEL, and the process ends where the model would start to read.
"""

import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from statistics import median

import harness
import numpy as np

from gemlet.api.embedder import choose_embedder
from gemlet.documents import search
from gemlet.documents.sentences import bounds

POOL = 300
QUERY = "Who was invited to the ball?"
UNTIL_THE_PROMPT = """
import os, sys
from gemlet.cli import main
from gemlet.documents.qa.evidence import Inquiry
Inquiry.support = lambda *arguments, **options: os._exit(0)
main(sys.argv[1:])
sys.exit(1)
"""


def cpu_seconds(*arguments: object) -> float:
    def spent() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = spent()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return spent() - before


def build(folder: Path, name: str) -> None:
    if embedder := choose_embedder(name):
        embed = embedder.embed
        one = cache(lambda text, kind: embed([text], kind)[0])
        embedder.embed = lambda texts, kind: np.stack([one(text, kind) for text in texts])
    search(QUERY, folder, embedder=embedder or "none")


def main() -> None:
    parser = harness.parser(__doc__, "indexing_many")
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--files", type=harness.positive, default=20_000)
    parser.add_argument("--embedders", nargs="+", default=["none"])
    arguments = parser.parse_args()
    text = " ".join(arguments.text.read_text(encoding="utf-8")[:200_000].split())
    pool = [text[start:end] for start, end in bounds(text) if 60 < end - start < 200][:POOL]
    generator, table = random.Random(0), []
    harness.compile_sources()
    os.environ["GEMLET_AUTO_SHORTLIST"] = "off"
    with harness.empty_home(), tempfile.TemporaryDirectory() as scratch:
        for number in range(arguments.files):
            Path(scratch, f"{number:05}.txt").write_text("\n\n".join(generator.sample(pool, 3)), encoding="utf-8")
        time.sleep(3)  # a file that is newer than this is hashed again by the next search
        for name in arguments.embedders:
            build(Path(scratch), name)
            given = QUERY, scratch, "--embedder", name
            commands = (
                ("-m", "gemlet", "search", *given),
                ("-c", UNTIL_THE_PROMPT, "ask", *given, "-m", arguments.model),
            )
            table.append([name, *(f"{median(cpu_seconds(*one) for _ in range(3)):.2f}" for one in commands)])
    harness.print_table(["Embedder", "search", "ask"], table)


if __name__ == "__main__":
    main()
