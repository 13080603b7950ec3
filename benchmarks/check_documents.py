"""Reads a folder of real documents and looks for each phrase of its `expected.json`, on its page or sheet.

    python benchmarks/check_documents.py FOLDER

The file is {"documents": {NAME: {"password"?, "phrases": [{"text", "page", "sheet"?}], "visible_only"?: [...]}}}.
White space is ignored. The `visible_only` phrases need the `ocr` extra.
"""

import argparse
import json
import sys
from pathlib import Path

from gemlet.documents import read


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    expected = json.loads((folder / "expected.json").read_text(encoding="utf-8"))["documents"]
    found = total = 0
    for name, facts in expected.items():
        document = read(folder / name, facts.get("password"))
        print(f"{name}: {len(document.passages)} passages", *document.warnings)
        for phrase in facts["phrases"] + facts.get("visible_only", []):
            sheet = f"sheet {phrase['sheet']}," if "sheet" in phrase else ""
            texts = [p.text for p in document.passages if p.page == phrase["page"] and p.location.startswith(sheet)]
            present = "".join(phrase["text"].split()) in "".join("".join(texts).split())
            found, total = found + present, total + 1
            if not present:
                print(f"  MISSING {phrase}")
    print(f"{found} of {total} phrases found, in {len(expected)} documents")
    return found != total


if __name__ == "__main__":
    sys.exit(main())
