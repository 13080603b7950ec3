"""Chat on the page, in headless Chromium. The model's replies are known, and hostile ones come from scripts."""

import base64
import io
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from PIL import Image
from playwright.sync_api import Page, expect

import gemlet
from gemlet.server import Settings, create_app, page_files
from tests.cli import scripted
from tests.server.browsing import (
    COMPLETIONS,
    PHONE,
    chromium,
    copied,
    downloaded,
    drop,
    ended,
    give_key,
    posted,
    press,
    reply_to,
    restore,
    say,
    script,
    second_tab,
    small_targets,
    stored,
    unlock,
    visit,
)
from tests.server.serving import KEY, app_in_thread

pytestmark = pytest.mark.programs

OTHER_KEY = "second-key"
CONTEXT = 600  # letters, since the model spells its prompts


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = gemlet.load(scripted.write(tmp_path_factory.mktemp("talker")), device="cpu", threads=1, context=CONTEXT)
    with app_in_thread(create_app(model, Settings(name="own", keys=[KEY, OTHER_KEY]), {"<b>a</b>": model})) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    with visit(browser, server.url) as page:
        yield page


def contents(body: dict) -> list[str]:
    return [message["content"] for message in body["messages"]]


def manage(page: Page, title: str) -> None:
    press(page, f"Rename, export or delete {title}")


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


def test_a_wrong_key_is_asked_for_again_and_the_right_one_survives_a_reload(browser, server):
    with visit(browser, server.url, key=None) as page:
        give_key(page, "wrong")
        expect(page.get_by_text("The server refused that key")).to_be_visible()
        page.keyboard.press("Escape")
        expect(page.locator("dialog:modal")).to_have_count(1)
        unlock(page)
        page.reload()
        expect(page.locator("#text")).to_be_enabled()
        expect(page.locator("#problem")).to_be_empty()


def test_a_conversation_shows_speed_and_cached_tokens(page):
    first = reply_to(page, "What is the capital of France?")
    expect(first.locator(".answer")).to_have_text(scripted.GREETING)
    expect(first.locator(".notes")).to_contain_text(re.compile(r"\d tokens/s"))
    expect(page.get_by_role("status").last).to_contain_text(scripted.GREETING)
    read = int(re.search(r"of (\d+) prompt", first.inner_text())[1])
    second = reply_to(page, "And of Italy?")
    assert int(re.search(r"(\d+) of \d+ prompt tokens cached", second.inner_text())[1]) >= read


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

    runaway = [unit * 5000 + "end" for unit in ("> ", "- ", "[", "*a ", "**a ", "_a ", "` ``", "[a](", "|")]
    assert all("end" in html for html in rendered(page, runaway))


def test_reasoning_is_folded_and_code_is_copied_exactly(page):
    code = "all:\n\techo '<b>'  # 好"
    sent = script(page, {"reasoning_content": "Let me see."}, {"content": "```make\n"}, {"content": f"{code}\n```"})
    page.get_by_label("Think first").check()
    reply = reply_to(page, "A makefile, please.")
    assert sent[0]["reasoning_effort"] == "medium"
    expect(reply.get_by_text("Let me see.")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("Let me see.")).to_be_visible()
    assert copied(reply.locator(".code button")) == code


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
    manage(page, tags[1])
    exported = MarkdownIt().render(downloaded(page, "Export").decode())
    assert not re.search("<(script|img|iframe|svg)", exported)
    assert exported.count("&lt;script&gt;") > 5


def test_enter_sends_neither_during_composition_nor_with_shift(page):
    sent, box, devtools = (
        script(page, {"content": "好"}),
        page.locator("#text"),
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
    with page.expect_file_chooser() as chooser:
        page.get_by_label("Attach images").click()
    chooser.value.set_files({"name": "button.png", "mimeType": "image/png", "buffer": png()})
    drop(page, {"pasted.png": png()}, "image/png", "paste")
    drop(page, {"dropped.png": png(), "unwanted.png": png()}, "image/png")
    page.get_by_label("Remove unwanted.png").click()
    reply_to(page, "Colour?")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(png()).decode()}}
    assert sent[0]["messages"][0]["content"] == [image] * 3 + [{"type": "text", "text": "Colour?"}]
    expect(page.locator(".user img")).to_have_count(3)


def test_a_refused_message_returns_to_the_box(page):
    drop(page, {"red.png": png()}, "image/png")
    say(page, "Colour?")  # the model has no vision tower
    expect(page.locator("#problem")).to_contain_text("image")
    expect(page.locator("#text")).to_have_value("Colour?")
    expect(page.get_by_label("Remove red.png")).to_be_visible()
    expect(page.locator("article")).to_have_count(0)


def test_a_broken_stream_says_so_and_a_new_chat_starts_afresh(page):
    for ending, message in [("", "connection closed"), ('{"error": {"message": "Out of luck."}}', "Out of luck.")]:
        sent = script(page, {"content": "Half"}, ending=ending)
        expect(reply_to(page, "Hello").get_by_role("alert")).to_contain_text(message)
        assert len(sent[0]["messages"]) == 1
        press(page, "New chat")
        expect(page.locator("article")).to_have_count(0)


def test_wide_replies_fit_a_narrow_window_in_both_themes(page):
    page.set_viewport_size({"width": 320, "height": 600})
    expect(page.locator("#chats")).to_be_hidden()
    script(page, {"content": f"{'w' * 200}\n\n```\n{'x' * 200}\n```\n{'|cell' * 30}\n{'|-' * 30}\n" + "\na\n" * 40})
    expect(reply_to(page, "y" * 200).locator(".notes")).to_be_in_viewport()
    assert page.locator("html, main").evaluate_all("all => all.map(box => box.scrollWidth)") == [320, 320]
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        brightness = Image.open(io.BytesIO(page.screenshot())).convert("L").resize((1, 1)).getpixel((0, 0))
        assert (brightness > 128) == (scheme == "light")


def test_the_model_and_the_system_prompt_belong_to_a_conversation(page):
    sent, choice = posted(page, "/completions"), page.get_by_role("combobox", name="Model")
    expect(choice.locator("option")).to_have_text(["own", "<b>a</b>"])
    reply_to(page, "One")
    choice.select_option("<b>a</b>")
    press(page, "System prompt")
    page.get_by_label("Instructions").fill("Be brief.")
    press(page, "Save")
    expect(page.locator("#system")).to_have_class(re.compile("set"))
    stored(page)
    page.reload()
    expect(page.locator(".reply")).to_have_count(1)
    reply_to(page, "Two")
    assert [body["model"] for body in sent] == ["own", "<b>a</b>"]
    assert sent[1]["messages"][0] == {"role": "system", "content": "Be brief."}
    with page.expect_request("**/documents/read") as reading:
        drop(page, {"note.txt": b"Blue."})
    assert reading.value.post_data_json.items() >= {"model": "<b>a</b>", "system": "Be brief."}.items()


def test_a_reload_back_and_a_new_chat_lose_nothing(page):
    def is_all_there() -> None:
        expect(page.locator("article.user, .answer")).to_have_text(["One", scripted.GREETING])
        expect(page.locator("#text")).to_have_value("A draft")
        expect(page.locator("#attachments .name")).to_have_text(["note.txt"])

    reply_to(page, "One")
    drop(page, {"note.txt": b"Blue."})
    page.locator("#text").fill("A draft")
    is_all_there()
    stored(page)
    page.reload()
    is_all_there()
    press(page, "New chat")
    expect(page.locator("article, #attachments li")).to_have_count(0)
    expect(page.locator("#text")).to_have_value("")
    page.go_back()
    is_all_there()
    page.go_forward()
    expect(page.locator("article")).to_have_count(0)
    page.get_by_role("link", name="One").click()
    is_all_there()
    expect(page.locator("#chat-list li")).to_have_count(1)


def test_a_conversation_is_renamed_exported_and_deleted_by_keyboard(page):
    reply_to(page, "One *star*")
    page.get_by_role("link", name="One").focus()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    page.get_by_label("Name", exact=True).fill("Stars")
    page.keyboard.press("Enter")
    manage(page, "Stars")
    wanted = f"# Stars\n\n## You\n\nOne \\*star\\*\n\n## own\n\n{scripted.GREETING}\n"
    assert downloaded(page, "Export").decode() == wanted
    manage(page, "Stars")
    press(page, "Delete")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    for key in ("Shift+Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("article, #chat-list li")).to_have_count(0)
    assert list(stored(page).values()) == [{"attachments": [], "conversations": [], "turns": []}]


def test_two_tabs_share_a_conversation_and_lose_none_of_its_turns(page):
    reply_to(page, "One")
    other, held = second_tab(page), []
    page.route(COMPLETIONS, lambda route: held.append(route))
    with page.expect_request(COMPLETIONS):
        say(page, "Two")
    expect(other.locator(".user")).to_have_text(["One", "Two"])
    reply_to(other, "Three")
    expect(page.locator(".user")).to_have_count(3)
    held[0].continue_()
    for tab in (page, other):
        expect(tab.locator(".answer")).to_have_text([scripted.GREETING] * 3)

    page.route("**/documents", lambda route: None)
    with page.expect_request("**/documents"):
        drop(page, {"note.txt": b"Blue."})
    with page.expect_event("requestfailed"):  # had it arrived, it would be back in both tabs
        press(other, "Remove note.txt")
    other.reload()
    expect(other.locator(".user")).to_have_text(["One", "Two", "Three"])
    manage(other, "One")
    press(other, "Delete")
    expect(other.get_by_text("Delete “One”?")).to_be_visible()
    press(other, "Delete")
    expect(page.locator("article, #chat-list li")).to_have_count(0)


def test_each_key_has_its_own_conversations_and_can_forget_them(page, server):
    reply_to(page, "Mine")
    press(page, "Lock")
    unlock(page, OTHER_KEY)  # at the address of the first key's conversation
    expect(page.locator("article, #chat-list li")).to_have_count(0)
    reply_to(page, "Theirs")
    read = posted(page, "/documents/read")
    drop(page, {"note.txt": b"Blue."})
    expect(page.locator("#attachments")).to_contain_text("Ready")
    assert len(before := stored(page)) == 2
    assert KEY not in str(before)
    assert OTHER_KEY not in str(before)
    press(page, "Forget everything")
    press(page.locator(".question"), "Forget everything")
    unlock(page)
    expect(page.locator("#chat-list a")).to_have_text(["Mine"])
    assert len(after := stored(page)) == 1
    assert "Theirs" not in str(after)
    assert server.http.post("/documents/read", json=read[0], headers={"x-api-key": OTHER_KEY}).status_code == 404


def test_a_key_that_is_given_later_does_not_get_the_open_conversation(page):
    reply_to(page, "Mine")
    page.route(COMPLETIONS, lambda route: route.fulfill(status=401), times=1)
    sent = posted(page, "/completions")
    say(page, "More")
    with page.expect_event("load"):
        give_key(page, OTHER_KEY)
    expect(page.locator("#text")).to_be_enabled()
    expect(page.locator("article, #chat-list li")).to_have_count(0)
    assert len(sent) == 1


def test_a_store_that_fails_is_reported(page):
    page.evaluate("() => { IDBObjectStore.prototype.put = function () { this.transaction.abort(); }; }")
    reply_to(page, "One")
    expect(page.locator("#problem")).to_contain_text("could not keep the conversation")
    assert not page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")


def test_a_message_that_was_stopped_before_its_first_token_goes_with_the_next(page):
    page.route(COMPLETIONS, lambda route: None, times=1)
    with page.expect_request(COMPLETIONS):
        say(page, "One")
    press(page, "Stop")
    expect(ended(page, 0)).to_contain_text("Stopped")
    expect(page.get_by_role("button", name="Try again")).to_be_visible()
    sent = posted(page, "/completions")
    reply_to(page, "Two")
    assert contents(sent[0]) == ["One\n\nTwo"]


def test_regenerating_and_editing_replace_turns_but_a_refusal_does_not(page):
    reply_to(page, "One")
    reply_to(page, "Two")
    page.route(COMPLETIONS, lambda route: route.abort())
    press(page, "Regenerate")
    expect(page.locator("#problem")).to_contain_text("cannot be reached")
    expect(page.locator(".answer")).to_have_text([scripted.GREETING] * 2)
    sent = script(page, {"content": "Again"})
    press(page, "Regenerate")
    expect(page.locator(".answer")).to_have_text([scripted.GREETING, "Again"])
    page.get_by_role("button", name="Edit").first.click()
    expect(page.locator(".question")).to_contain_text("removes your later messages (1)")
    page.get_by_label("Your message").fill("Uno")
    press(page, "Send again")
    expect(page.locator("article.user, .answer")).to_have_text(["Uno", "Again"])
    assert list(map(contents, sent)) == [["One", scripted.GREETING, "Two"], ["Uno"]]


def test_a_full_context_leaves_out_the_oldest_turns_and_says_which(page):
    sent, texts = posted(page, "/completions"), [letter * (CONTEXT // 4) for letter in "abcd"]
    for text in texts:
        reply = reply_to(page, text)
    expect(reply.locator(".answer")).to_have_text(scripted.GREETING)
    expect(page.locator("#turns .caution")).to_have_text([re.compile("did not see your first 2 messages")])
    assert contents(sent[-1]) == [texts[2], scripted.GREETING, texts[3]]

    sent.clear()
    expect(reply_to(page, "For ever @")).to_contain_text("Cut off")
    assert [contents(body)[0] for body in sent] == [texts[2]]
    press(page, "Regenerate")
    expect(page.locator(".reply").last).to_contain_text("first 3 messages")
    ended(page, 4)

    say(page, "e" * CONTEXT)
    expect(page.locator("#problem")).to_contain_text("This message is too long for the model")
    expect(page.locator("#text")).to_have_value("e" * CONTEXT)


def test_a_new_turn_touches_none_of_the_200_before_it(page):
    reply_to(page, "One")
    ((name, records),) = stored(page).items()
    text = "A **long** reply.\n\n- one\n- two\n\n" * 10
    records["turns"] = [records["turns"][0] | {"id": f"{n:09}", "text": text} for n in range(200)]
    restore(page, {name: records})
    page.get_by_role("link", name="One").click()
    expect(page.locator(".notes").nth(199)).to_be_in_viewport()
    page.evaluate(
        """() => {
            window.work = { touched: 0, written: new Set() };
            const observer = new MutationObserver((changes) => (work.touched += changes.length));
            const all = { subtree: true, childList: true, attributes: true, characterData: true };
            for (const turn of document.querySelectorAll(".turn")) observer.observe(turn, all);
            const { put } = IDBObjectStore.prototype;
            IDBObjectStore.prototype.put = function (record) {
                if (this.name === "turns") work.written.add(record.id);
                return put.call(this, record);
            };
        }"""
    )
    expect(reply_to(page, "Last").locator(".notes")).to_be_in_viewport()
    assert page.evaluate("[work.touched, work.written.size]") == [0, 1]


def test_a_phone_in_chinese_has_large_targets_and_no_english(browser, server):
    with visit(browser, server.url, locale="zh-CN", **PHONE) as page:
        script(page, {"reasoning_content": "想"}, {"content": "好"})
        reply_to(page, "你好")
        assert small_targets(page) == []
        press(page, "显示或隐藏对话列表")
        press(page, "重命名、导出或删除“你好”")
        expect(page.get_by_label("名称")).to_be_visible()
        assert small_targets(page) == []
        assert page.locator("html").get_attribute("lang") == "zh-Hans"
        assert set(re.findall("[a-zA-Z]{2,}", page.locator("body").inner_text())) <= {"gemlet", "own"}
        for _ in ("the dialog", "the list"):
            page.keyboard.press("Escape")
        drop(page, {"空.txt": b"", "坏 (1).pdf": b"not one"})
        expect(page.locator("#problem p")).to_have_count(2)
        assert set(page.locator("#problem p").all_text_contents()) == {
            "空.txt 是空文件。",
            "坏 (1).pdf 的实际格式不是 PDF。",
        }
        said = page.evaluate(
            """async () => {
                const { place, unreadNotes } = await import("./page/wording.js");
                const places = ["Clause 5, page 2", "lines 3-4, lines of credit"];
                const notes = unreadNotes(["page 1: damage prevents reading pages 2-3, 5."]);
                return [place({ page: 2, location: places[0] }), place({ location: places[1] }), ...notes];
            }"""
        )
        assert said == ["第 2 页, Clause 5", "第 3-4 行, lines of credit", "未能读取：page 1：第 2-3, 5 页已损坏。"]


def test_every_text_is_translated_with_the_same_values():
    folder = Path(page_files.__file__).parent / "page"
    scripts = "".join(file.read_text(encoding="utf-8") for file in folder.glob("*.js"))
    html = re.sub("<noscript>.*</noscript>", "", (folder / "index.html").read_text(encoding="utf-8"))
    texts = re.findall(r'\bt\("([^"]+)"', scripts) + re.findall(r">([A-Z][^<>]*)<", html)
    texts += re.findall(r'(?:aria-label|title|placeholder|data-drop)="([^"]+)"', html)
    tables = (folder / "chinese.js").read_text(encoding="utf-8").split("SERVER_CHINESE")
    chinese, from_server = (dict(re.findall(r'^  "(.+)": "(.+)",$', table, re.MULTILINE)) for table in tables)
    assert set(chinese) == set(texts)
    for english, translated in chinese.items():
        assert set(re.findall(r"\{\w+}", english)) == set(re.findall(r"\{\w+}", translated))

    # The server's sentences are known by their wording, so a change to one must reach this table.
    source = "".join(file.read_text(encoding="utf-8") for file in folder.parents[1].rglob("*.py"))
    for english, translated in from_server.items():
        assert set(re.findall(r"\{\w+}", translated)) <= set(re.findall(r"\{\w+}", english))
        assert max(re.split(r"\{\w+}", english), key=len).strip(" :.") in source
