"""How quickly the chat page responds with a conversation of 200 turns, and with a PDF of 500 pages.

Run it from the repository's root, with Chromium on PATH: python -m benchmarks.page
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gemlet
from tests.cli import scripted
from tests.documents.readers.pdfs import pdf
from tests.server.browsing import chromium, drop, reply_to, restore, stored, visit
from tests.server.serving import in_thread

REPLY = "A **long** reply with `code` in it.\n\n- one\n- two\n\n" * 10
# Waits in the page itself, since Playwright's own polling would round every figure up.
PAINTED = """async (selector) => {
    do await new Promise(requestAnimationFrame); while (!document.querySelector(selector));
    await new Promise((resolve) => setTimeout(resolve));
}"""


def measure(page, what: str, act: Callable[[int], str], repeats: int = 1) -> None:
    """`act` does something, and gives a selector for what then appears."""
    seconds = []
    for number in range(repeats):
        start = time.perf_counter()
        page.evaluate(PAINTED, act(number))
        seconds.append(time.perf_counter() - start)
    print(f"{what}: {statistics.median(seconds) * 1000:,.0f} ms")


def main(page) -> None:
    def click(target: str, wanted: str) -> str:
        page.evaluate("(target) => document.querySelector(target).click()", target)
        return wanted

    def press_key(_: int) -> str:
        page.keyboard.press("a")
        return "#text"

    reply_to(page, "One")
    ((name, records),) = stored(page).items()
    records["turns"] = [records["turns"][0] | {"id": f"{number:09}", "text": REPLY} for number in range(200)]
    restore(page, {name: records})
    measure(page, "Opening 200 turns", lambda _: click("#chat-list a", ".turn:nth-child(200)"))
    measure(page, "A key pressed under them", press_key, 30)

    page.route("**/documents/read", lambda route: route.fulfill(body="data: [DONE]\n\n"))  # the model is not measured
    lines = [
        (72, 750 - 14 * line, f"Line {line} of a page that is about as full as a contract's.") for line in range(48)
    ]
    drop(page, {"long.pdf": pdf(*([*lines, (72, 770, f"Part {n * n}")] for n in range(500)))})
    page.get_by_text("Ready").wait_for(timeout=120_000)
    measure(page, "Opening a PDF of 500 pages", lambda _: click("#attachments .name", ".sheet"))
    measure(page, "Its next page", lambda number: click("#page-on", f"[alt^='Page {number + 2} ']"), 20)
    measure(page, "Its text", lambda _: click("#source-toggle", ".text"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = gemlet.load(scripted.write(Path(folder)), device="cpu", threads=1)
        with in_thread(model) as served, chromium() as browser, visit(browser, served.url, key=None) as opened:
            main(opened)
