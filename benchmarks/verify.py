"""The verdicts of `gemlet verify` on sentences that cite the Civil Code rightly, wrongly, or where it has no article.

python benchmarks/verify.py civil-code-zh.md [--model MODEL] [--embedder EMBEDDER]
"""

import argparse
import re
import tomllib
from collections import Counter
from pathlib import Path

import gemlet
from gemlet.documents import verify

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("code")
    parser.add_argument("--model")
    parser.add_argument("--embedder")
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data" / "verify.toml")
    arguments = parser.parse_args()
    cases = tomllib.loads(arguments.data.read_text(encoding="utf-8"))["sentence"]
    model = arguments.model and gemlet.load(arguments.model, cache=False)
    found = verify(
        "\n\n".join(case["text"] for case in cases), arguments.code, model=model, embedder=arguments.embedder
    )
    verdicts, named = Counter(), Counter()
    for case, reference in zip(cases, found, strict=True):
        verdicts[case["verdict"], reference.verdict] += 1
        named[case["verdict"]] += re.sub(r"\D", "", reference.fits) == str(case["article"])
    for (truth, verdict), count in sorted(verdicts.items()):
        print(f"{truth}, judged {verdict}: {count}")
    print(f"the right article was named for {named['mismatch']} misnumbered and {named['missing']} missing ones")
