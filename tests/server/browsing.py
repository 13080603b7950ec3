"""Headless Chromium, and the things that a user does on the chat page."""

import base64
import json
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

from tests.server.serving import KEY

COMPLETIONS = "**/v1/chat/completions"
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}

PATIENCE = 180_000  # milliseconds; on a busy machine, a first answer waits long for its calibration

expect.set_options(timeout=PATIENCE)


@contextmanager
def chromium():
    program = shutil.which("chromium")
    assert program, "Chromium is not on PATH; .ci/tools installs it."
    with sync_playwright() as playwright:
        # No other host can be reached. A route that refused them would send every request through Python.
        sealed = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=program, args=[*sealed, "--disable-gpu"])


@contextmanager
def visit(browser, url: str, key: str | None = KEY, **options):
    """The page in a new profile. Every use also shows that it has no script error and calls no other host."""

    def is_own(address: str) -> bool:
        return address.removeprefix("blob:").startswith(url)

    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as context:
        context.set_default_timeout(PATIENCE)
        context.on("request", lambda request: is_own(request.url) or faults.append(request.url))
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page = context.new_page()
        page.goto(url)
        if key:
            unlock(page, key)
        yield page
    assert faults == []


def second_tab(page: Page) -> Page:
    other = page.context.new_page()
    other.goto(page.url)
    unlock(other)
    return other


def give_key(page: Page, key: str) -> None:
    page.locator("[type=password]").fill(key)
    page.keyboard.press("Enter")


def unlock(page: Page, key: str = KEY) -> None:
    give_key(page, key)
    expect(page.locator("#text")).to_be_enabled()


def say(page: Page, text: str) -> None:
    page.locator("#text").fill(text)
    page.locator("#text").press("Enter")


def ended(page: Page, number: int):
    """The reply with this index, once it has ended."""
    expect(reply := page.locator(".reply").nth(number)).to_have_attribute("aria-busy", "false")
    return reply


def reply_to(page: Page, text: str):
    number = page.locator(".reply").count()
    say(page, text)
    return ended(page, number)


def press(page, name: str) -> None:
    page.get_by_role("button", name=name, exact=True).click()


def drop(page: Page, files: dict[str, bytes], media_type: str = "", how: str = "drop") -> None:
    page.evaluate(
        """([how, type, contents]) => {
            const files = new DataTransfer();
            for (const [name, data] of contents) {
                files.items.add(new File([Uint8Array.from(atob(data), (byte) => byte.charCodeAt())], name, { type }));
            }
            const options = { dataTransfer: files, clipboardData: files, bubbles: true };
            document.body.dispatchEvent(new (how === "drop" ? DragEvent : ClipboardEvent)(how, options));
        }""",
        [how, media_type, [[name, base64.b64encode(data).decode()] for name, data in files.items()]],
    )


def posted(page: Page, path: str) -> list[dict]:
    """A list that collects the bodies that are posted to a route from now on."""
    bodies = []
    page.on("request", lambda request: request.url.endswith(path) and bodies.append(request.post_data_json))
    return bodies


def script(page: Page, *deltas: dict, ending: str = "[DONE]") -> list[dict]:
    """Answers every request for a reply with `deltas`. The list that it returns collects the requests."""
    sent, events = [], [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas]

    def answer(route) -> None:
        sent.append(route.request.post_data_json)
        route.fulfill(body=": keep-alive\n\n" + "".join(f"data: {data}\n\n" for data in [*events, ending] if data))

    page.route(COMPLETIONS, answer)
    return sent


def hold_back(page: Page, path: str, pattern: str) -> None:
    """The page gets a route's events up to the first that matches, and the rest once a test calls `release()` in it."""
    page.evaluate(
        """([path, pattern]) => {
            const [real, released] = [fetch, new Promise((resolve) => (window.release = resolve))];
            window.fetch = async (address, options) => {
                if (address !== path) return real(address, options);
                const text = await (await real(address, options)).text();
                const end = text.indexOf("\\n", text.search(pattern)) + 1;
                const [head, tail] = [text.slice(0, end), text.slice(end)];
                const start = async (stream) => [stream.enqueue(head), await released, stream.enqueue(tail)];
                return new Response(new ReadableStream({ start }).pipeThrough(new TextEncoderStream()));
            };
        }""",
        [path, pattern],
    )


def copied(button) -> str:
    """What a Copy button puts on the clipboard. It says so only for a moment, which polling could miss."""
    said, text = button.evaluate(
        """async (node) => {
            const changed = new Promise((resolve) => new MutationObserver(resolve).observe(node, { childList: true }));
            node.click();
            await changed;
            return [node.textContent, await navigator.clipboard.readText()];
        }"""
    )
    assert said == "Copied"
    return text


def downloaded(page: Page, button: str) -> bytes:
    with page.expect_download() as download:
        press(page, button)
    return Path(download.value.path()).read_bytes()


def stored(page: Page) -> dict:
    """All that the browser keeps for the site, by database and store. It waits for the writes that have begun."""
    return page.evaluate(
        """async () => {
            const result = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
            const all = {};
            for (const { name } of await indexedDB.databases()) {
                const database = await result(indexedDB.open(name));
                all[name] = {};
                for (const store of database.objectStoreNames) {
                    all[name][store] = await result(database.transaction(store).objectStore(store).getAll());
                    for (const record of all[name][store]) if (record.blob) record.blob = await record.blob.text();
                }
                database.close();
            }
            return localStorage.length ? { ...all, ...localStorage } : all;
        }"""
    )


def restore(page: Page, databases: dict) -> None:
    """Writes what `stored` gave, in version 1 of the format, in place of what the browser has."""
    page.goto(page.url.partition("#")[0] + "health")
    page.evaluate(
        """async (all) => {
            const result = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
            for (const [name, stores] of Object.entries(all)) {
                await result(indexedDB.deleteDatabase(name));
                const request = indexedDB.open(name, 1);
                request.onupgradeneeded = () => {
                    for (const [store, records] of Object.entries(stores)) {
                        const keyPath = store === "conversations" ? "id" : ["conversation", "id"];
                        const made = request.result.createObjectStore(store, { keyPath });
                        for (const one of records) made.put(one.blob ? { ...one, blob: new Blob([one.blob]) } : one);
                    }
                };
                (await result(request)).close();
            }
        }""",
        databases,
    )
    page.goto(page.url.removesuffix("health"))
    expect(page.locator("#text")).to_be_enabled()


def small_targets(page: Page) -> list[str]:
    """The controls on show that are under 44 pixels wide or high, or that have no name."""
    return page.evaluate(
        """() => [...document.querySelectorAll("button, select, textarea, input, summary, nav a")]
            .filter((node) => node.checkVisibility())
            .filter((node) => {
                const { width, height } = (node.type === "checkbox" ? node.parentNode : node).getBoundingClientRect();
                return Math.min(width, height) < 43.9 || !(node.ariaLabel || node.labels?.length || node.textContent);
            })
            .map((node) => node.outerHTML)"""
    )
