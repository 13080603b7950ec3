"""Reads a folder of documents and checks their text against its `expected.json` or its `cases.json`.

    python benchmarks/check_documents.py FOLDER

`expected.json` is
{"documents": {NAME: {"password"?, "phrases": [{"text", "page", "sheet"?}], "visible_only"?: [...]}}}.
Each phrase must be on its page or sheet, white space aside. The `visible_only` phrases need the `ocr` extra.

`cases.json` is [{"file", "has": [TEXT], "lacks": [TEXT], "search"?, "needs_warning"?, "or_warning"?}]. Tabs and line
ends count, but a text with neither may be wrapped over lines. With `search`, only the passages that hold that word are
looked at. `or_warning` lets a file pass that names what it left unread.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from gemlet import GemletError
from gemlet.documents import read


def check_phrases(folder: Path, expected: dict[str, Any]) -> bool:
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
    return found == total


def check_cases(folder: Path, cases: list[dict[str, Any]]) -> bool:
    passed = 0
    for case in cases:
        faults = faults_of(folder, case)
        print(f"{case['file']}: {'; '.join(faults) or 'right'}")
        passed += not faults
    print(f"{passed} of {len(cases)} cases right")
    return passed == len(cases)


def faults_of(folder: Path, case: dict[str, Any]) -> list[str]:
    try:
        document = read(folder / case["file"], case.get("password"))
    except GemletError as error:
        return [str(error)]
    text = "\n".join(passage.text for passage in document.passages if case.get("search", "") in passage.text)

    def holds(part: str) -> bool:
        return part in f"\n{text}\n" or part in text.replace("\n", " ")

    faults = [f"HAS {part!r}" for part in case["lacks"] if holds(part)]
    if not (case.get("or_warning") and document.unread):
        faults += [f"LACKS {part!r}" for part in case["has"] if not holds(part)]
    if case.get("needs_warning") and not document.warnings:
        faults.append("NO WARNING")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if (cases := folder / "cases.json").exists():
        return not check_cases(folder, json.loads(cases.read_text(encoding="utf-8")))
    if not (expected := folder / "expected.json").exists():
        parser.error(f"{folder} has neither an expected.json nor a cases.json")
    return not check_phrases(folder, json.loads(expected.read_text(encoding="utf-8"))["documents"])


if __name__ == "__main__":
    sys.exit(main())
