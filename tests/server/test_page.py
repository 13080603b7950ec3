"""The chat page in headless Chromium, served by a real process. Markdown and hostile output come from scripts."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import Page, expect, sync_playwright

from tests.api.adapters.making import random_adapter
from tests.server.serving import KEY, in_process

pytestmark = pytest.mark.programs

CONTRACT = Path(__file__).parents[2] / "examples" / "contract.md"
COMPLETIONS = "**/v1/chat/completions"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server(smollm):
    with in_process(smollm) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "Chromium is not on PATH; .ci/tools installs it."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def locked(browser, server):
    """The page before a key is given. Every test also shows that it has no script error and calls no other host."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults = context.new_page(), []
        context.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.goto(server.url)
        yield page
    assert faults == []


@pytest.fixture
def page(locked):
    give_key(locked, KEY)
    expect(locked.locator("#model")).not_to_be_empty()
    return locked


def give_key(page: Page, key: str) -> None:
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def say(page: Page, text: str) -> None:
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def reply_to(page: Page, text: str):
    reply = page.locator(".reply").nth(page.locator(".reply").count())
    say(page, text)
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def script(page: Page, *deltas: dict, ending: str = "[DONE]") -> list[dict]:
    """Answers every request for a reply with `deltas`. The list that it returns collects the requests."""
    sent, events = [], [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas]

    def answer(route) -> None:
        sent.append(route.request.post_data_json)
        route.fulfill(body=": keep-alive\n\n" + "".join(f"data: {data}\n\n" for data in [*events, ending] if data))

    page.route(COMPLETIONS, answer)
    return sent


def steer(page: Page, **options) -> None:
    """Requests go on to the real model, with `options` added."""
    page.route(COMPLETIONS, lambda route: route.continue_(post_data=route.request.post_data_json | options))


def hand_over(page: Page, how: str, name: str, media_type: str, data: bytes) -> None:
    if how == "button":
        with page.expect_file_chooser() as chooser:
            page.get_by_label("Attach images").click()
        return chooser.value.set_files({"name": name, "mimeType": media_type, "buffer": data})
    page.evaluate(
        """([how, name, type, data]) => {
            const files = new DataTransfer();
            files.items.add(new File([new Uint8Array(data)], name, { type }));
            const options = { dataTransfer: files, clipboardData: files, bubbles: true };
            document.body.dispatchEvent(new (how === "drop" ? DragEvent : ClipboardEvent)(how, options));
        }""",
        [how, name, media_type, list(data)],
    )


def png() -> bytes:
    Image.new("RGB", (8, 8), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def rendered(page: Page, texts: list[str]) -> list[str]:
    return page.evaluate(
        """async (texts) => {
            const { renderMarkdown } = await import("./page/markdown.js");
            const box = document.createElement("div");
            return texts.map((text) => (renderMarkdown(box, text), box.innerHTML));
        }""",
        texts,
    )


def test_a_wrong_key_is_asked_for_again_and_the_right_one_survives_a_reload(locked):
    give_key(locked, "wrong")
    expect(locked.get_by_text("The server refused that key")).to_be_visible()
    give_key(locked, KEY)
    expect(locked.locator("#model")).not_to_be_empty()
    locked.reload()
    expect(locked.locator("#model")).not_to_be_empty()
    expect(locked.get_by_label("API key")).to_be_hidden()


def test_a_real_conversation_shows_speed_and_cached_tokens(page):
    steer(page, temperature=0, max_tokens=10)
    first = reply_to(page, "What is the capital of France?")
    expect(first.locator(".answer")).to_contain_text("Paris")
    expect(first.locator(".notes")).to_contain_text(re.compile(r"\d tokens/s"))
    read = int(re.search(r"of (\d+) prompt", first.inner_text())[1])
    second = reply_to(page, "And of Italy?")
    assert int(re.search(r"(\d+) of \d+ prompt tokens cached", second.inner_text())[1]) >= read


def test_stop_keeps_the_text_so_far_and_ends_the_work(page, server):
    steer(page, temperature=0, ignore_eos=True)
    say(page, "Tell a long story.")
    expect(page.locator(".answer")).to_contain_text(re.compile(r"\w+ \w+"))
    page.get_by_label("Stop").click()
    expect(page.locator(".notes")).to_contain_text("Stopped")
    expect(page.locator(".answer")).not_to_be_empty()
    expect(page.get_by_label("Send")).to_be_visible()
    server.wait_until_idle()
    assert server.metric("gemlet_replies_total", reason="cancelled") == 1


MARKDOWN = {
    "# A *b*\ntext": "<h2>A <em>b</em></h2><p>text</p>",
    "**注意：**正文 ***x*** ~~y~~": "<p><strong>注意：</strong>正文 <strong><em>x</em></strong> <del>y</del></p>",
    "**a *b*** and *c **d** e*": "<p><strong>a <em>b</em></strong> and <em>c <strong>d</strong> e</em></p>",
    r"snake_case_name, 2 * 3 * 4, \*no\*": "<p>snake_case_name, 2 * 3 * 4, *no*</p>",
    "`**a**` and `` a`b ``": "<p><code>**a**</code> and <code>a`b</code></p>",
    "3. a\n  - b\n\n4. c\n\nd": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
    "<li><p>c</p></li></ol><p>d</p>",
    "a:\n*   b\n    * c\n* * *": "<p>a:</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li></ul><hr>",
    "> a\n> - b": "<blockquote><p>a</p><ul><li><p>b</p></li></ul></blockquote>",
    "a | b\n--|--:\n`x\\|y` | 1<br>2": "<div><table><thead><tr><th>a</th><th>b</th></tr></thead>"
    "<tbody><tr><td><code>x|y</code></td><td>1<br>2</td></tr></tbody></table></div>",
    "[a](https://a.test/b_(c)) https://b.test/c。": '<p><a href="https://a.test/b_(c)">a</a> '
    '<a href="https://b.test/c">https://b.test/c</a>。</p>',
    "````md\n```\n# a": "<div><div><span>md</span><button>Copy</button></div><pre><code>```\n# a</code></pre></div>",
}


def test_markdown_renders_the_same_whole_and_a_character_at_a_time(page):
    for text, wanted in MARKDOWN.items():
        (whole,) = rendered(page, [text])
        assert re.sub(r' (?!href|start)\w+="[^"]*"', "", whole) == wanted
        assert rendered(page, [text[:end] for end in range(len(text) + 1)])[-1] == whole


def test_runaway_markup_keeps_its_text(page):
    texts = [unit * 5000 + "end" for unit in ("> ", "- ", "[", "*a ", "**a ", "_a ", "` ``", "[a](", "|")]
    assert all("end" in html for html in rendered(page, texts))


def test_reasoning_is_folded_and_code_is_copied_exactly(page):
    code = "all:\n\techo '<b>'  # 好"
    sent = script(page, {"reasoning_content": "Let me see."}, {"content": "```make\n"}, {"content": f"{code}\n```"})
    page.get_by_label("Think first").check()
    reply = reply_to(page, "A makefile, please.")
    assert sent[0]["reasoning_effort"] == "medium"
    expect(reply.get_by_text("Let me see.")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("Let me see.")).to_be_visible()
    reply.locator(".code button").click()
    expect(reply.locator(".code button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == code


def test_hostile_output_stays_text(page):
    tags = ["<script>document.title = 1</script>", '<img src=x onerror="document.title = 1">', "<iframe srcdoc=x>"]
    targets = ["javascript:alert(1)", "JaVaScRiPt:alert(1)", "data:text/html,x", "//a.test", "/metrics", "file:///a"]
    links = [f"[a]({target})" for target in targets]
    blocks = [f"{wrap}{tag}" for tag in tags for wrap in ("", "# ", "- ", "> ", "a|b\n-|-\nc|")]
    text = "\n\n".join([*blocks, *links, "![leak](https://a.test/?secret)", '[b](https://a.test/"onclick="a)'])
    script(page, {"reasoning_content": text}, {"content": text + "\n\n```<svg/onload=a>\n" + tags[0]})
    answer = reply_to(page, tags[1]).locator(".answer")
    assert all(literal in answer.inner_text() for literal in tags + links)
    expect(page.locator("#turns :is(script, img, iframe, svg, [onclick], [onerror])")).to_have_count(0)
    assert answer.locator("a").evaluate_all("links => links.map(link => link.origin)") == ["https://a.test"] * 2
    assert page.title() == "gemlet"


def test_enter_sends_neither_during_composition_nor_with_shift(page):
    sent, box, devtools = (
        script(page, {"content": "好"}),
        page.get_by_label("Message"),
        page.context.new_cdp_session(page),
    )
    box.focus()
    devtools.send("Input.imeSetComposition", {"text": "nihao", "selectionStart": 5, "selectionEnd": 5})
    devtools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    devtools.send("Input.insertText", {"text": "你好"})
    # As Safari does it: after the composition has ended.
    devtools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 229})
    box.press("Shift+Enter")
    page.keyboard.insert_text("世界")
    box.press("Enter")
    expect(page.locator(".answer")).to_have_text("好")
    assert [body["messages"] for body in sent] == [[{"role": "user", "content": "你好\n世界"}]]


def test_images_arrive_by_button_paste_and_drop(page):
    sent = script(page, {"content": "Red."})
    for how in ("button", "paste", "drop"):
        hand_over(page, how, f"{how}.png", "image/png", png())
    hand_over(page, "drop", "unwanted.png", "image/png", png())
    page.get_by_label("Remove unwanted.png").click()
    reply_to(page, "Colour?")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(png()).decode()}}
    assert sent[0]["messages"][0]["content"] == [image] * 3 + [{"type": "text", "text": "Colour?"}]
    expect(page.locator(".user img")).to_have_count(3)


def test_a_refused_message_returns_to_the_box(page):
    hand_over(page, "drop", "red.png", "image/png", png())
    say(page, "Colour?")  # the real model has no vision tower
    expect(page.locator("#problem")).to_contain_text("image")
    expect(page.get_by_label("Message")).to_have_value("Colour?")
    expect(page.get_by_label("Remove red.png")).to_be_visible()
    expect(page.locator("article")).to_have_count(0)


def test_a_broken_stream_says_so_and_a_new_chat_forgets_it(page):
    for ending, message in [("", "connection closed"), ('{"error": {"message": "Out of luck."}}', "Out of luck.")]:
        sent = script(page, {"content": "Half"}, ending=ending)
        expect(reply_to(page, "Hello").get_by_role("alert")).to_contain_text(message)
        assert len(sent[0]["messages"]) == 1
        page.get_by_text("New chat").click()


def test_wide_replies_fit_a_phone_in_both_themes(page):
    page.set_viewport_size({"width": 320, "height": 600})
    script(page, {"content": f"{'w' * 200}\n\n```\n{'x' * 200}\n```\n{'|cell' * 30}\n{'|-' * 30}\n" + "\na\n" * 40})
    expect(reply_to(page, "y" * 200).locator(".notes")).to_be_in_viewport()
    assert page.locator("html, main").evaluate_all("all => all.map(box => box.scrollWidth)") == [320, 320]
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        brightness = Image.open(io.BytesIO(page.screenshot())).convert("L").resize((1, 1)).getpixel((0, 0))
        assert (brightness > 128) == (scheme == "light")


def test_a_dropped_document_is_read_at_once_and_a_citation_opens_its_passage(page):
    with page.expect_request("**/documents/read"):
        hand_over(page, "drop", "<b>contract.md", "", CONTRACT.read_bytes())
    expect(page.locator("#attachments")).to_contain_text("ready")
    reply = reply_to(page, "Within how many days must the Buyer pay each invoice?")
    expect(reply.locator(".notes")).to_contain_text("Read everything")
    quote = reply.locator("q").first.text_content()
    assert quote in CONTRACT.read_text(encoding="utf-8")
    reply.locator(".citations button").first.click()
    expect(page.locator("#passage-title")).to_contain_text("<b>contract.md")
    expect(page.locator("#passage mark")).to_be_visible()
    assert page.locator("#passage mark").text_content() == quote
    page.keyboard.press("Escape")
    with page.expect_response(lambda response: response.request.method == "DELETE" and response.ok):
        page.get_by_label("Remove").click()


def test_an_unreadable_document_is_named_and_taken_away(page):
    hand_over(page, "button", "scan.pdf", "application/pdf", b"not one")
    expect(page.locator("#problem")).to_contain_text("scan.pdf is not a PDF")
    expect(page.locator("#attachments li")).to_have_count(0)


def test_an_adapter_can_be_chosen(browser, smollm, tmp_path):
    adapter = random_adapter(smollm, tmp_path, 0, only=".0.")
    with in_process(smollm, "--name", "own", "--adapter", f"<b>a</b>={adapter}") as served, browser.new_page() as page:
        page.goto(served.url)
        give_key(page, KEY)
        choice = page.get_by_role("combobox", name="Model")
        expect(choice.locator("option")).to_have_text(["own", "<b>a</b>"])
        sent = script(page, {"content": "Yes"})
        reply_to(page, "One")
        choice.select_option("<b>a</b>")
        reply_to(page, "Two")
        assert [body["model"] for body in sent] == ["own", "<b>a</b>"]
        with page.expect_request("**/documents/read") as reading:
            page.locator("#picker").set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"Blue."})
        assert reading.value.post_data_json["model"] == "<b>a</b>"
