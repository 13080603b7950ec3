"""Documents on the chat page, in headless Chromium, against a real process with a real model."""

import io
import json
import os
import re
from contextlib import ExitStack
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import numpy as np
import pytest
from openpyxl import load_workbook
from PIL import Image
from playwright.sync_api import Page, expect

from tests.documents.readers.pdfs import pdf
from tests.server.browsing import (
    COMPLETIONS,
    PHONE,
    chromium,
    copied,
    downloaded,
    drop,
    ended,
    give_key,
    hold_back,
    posted,
    press,
    reply_to,
    restore,
    say,
    small_targets,
    stored,
    visit,
)
from tests.server.serving import in_process

pytestmark = pytest.mark.programs

# Its English part, since each further language would be calibrated.
CONTRACT = (Path(__file__).parents[2] / "examples" / "contract.md").read_bytes().partition(b"## 5")[0]
PAYMENT = "The Buyer shall pay each invoice within 45 days."
QUESTION = "Within how many days must the Buyer pay each invoice?"


class Restartable(ExitStack):
    def __init__(self, *arguments):
        super().__init__()
        self._arguments, self._environment = arguments, dict(os.environ)  # its home has the model's calibration
        self.served = self.enter_context(in_process(*arguments))
        self.url = self.served.url

    def restart(self) -> None:
        self.close()
        with mock.patch.dict(os.environ, self._environment):
            self.served = self.enter_context(in_process(*self._arguments, "--port", urlsplit(self.url).port))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("shelf") / "Contracts" / "2026").mkdir(parents=True)
    (folder / "terms.pdf").write_bytes(pdf([(72, 700, PAYMENT)]))
    (folder / "broken.docx").write_bytes(b"not one")
    return folder


@pytest.fixture(scope="module")
def server(smollm, library):
    with Restartable(smollm, "--documents", library.parent, "--max-body", "1M", "--threads", 1) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    with visit(browser, server.url) as page:
        yield page


def chips(page: Page):
    return page.locator("#attachments .name")


def add(page: Page, files: dict[str, bytes]) -> None:
    count = chips(page).count() + len(files)
    drop(page, files)
    expect(page.locator("#attachments small")).to_have_text(["Ready"] * count)


def open_citation(reply) -> None:
    reply.locator(".citation").first.click()


def test_stop_keeps_the_text_so_far_and_ends_the_work(page, server):
    endless = {"temperature": 0, "ignore_eos": True}
    page.route(COMPLETIONS, lambda route: route.continue_(post_data=route.request.post_data_json | endless))
    say(page, "Tell a long story.")
    expect(page.locator(".answer")).to_contain_text(re.compile(r"\w+ \w+"))
    press(page, "Stop")
    expect(ended(page, 0)).to_contain_text("Stopped")
    expect(page.locator(".answer")).not_to_be_empty()
    server.served.wait_until_idle()
    assert server.served.metric("gemlet_replies_total", reason="cancelled") == 1


def test_a_quote_opens_in_its_text_and_is_copied_with_its_source(page):
    asked, uploads = posted(page, "/documents/ask"), posted(page, "/documents")
    hostile = b"Note\n\n&lt;img src=x onerror=alert(1)&gt;"
    add(page, {"<b>contract.md": b"<html>" + hostile})
    add(page, {"<b>contract.md": CONTRACT})
    drop(page, {"<b>contract.md": b"<html>" + hostile, "again.md": CONTRACT})
    expect(page.locator("#problem")).to_have_text(
        "again.md is the same file as <b>contract (2).md, so it was not added."
    )
    expect(chips(page)).to_have_text(["<b>contract.md", "<b>contract (2).md"])
    assert len(uploads) == 2

    page.get_by_label("Think first").check()
    reply = reply_to(page, QUESTION)
    expect(reply.locator(".notes")).to_contain_text(re.compile(r"Read everything: \d+ tokens Support [01]\.\d\d"))
    open_citation(reply)
    expect(page.locator("#source-title")).to_contain_text("<b>contract (2).md")
    expect(page.locator("#source mark")).to_have_text(PAYMENT)
    expect(page.locator("#source")).to_contain_text("200,000 yuan")
    page.keyboard.press("Escape")
    expect(reply.locator(".citation").first).to_be_focused()
    assert f"“{PAYMENT}” — <b>contract (2).md, 2. Payment" in copied(reply.get_by_text("Copy"))

    chips(page).first.click()
    expect(page.locator("#source")).to_contain_text("<img src=x onerror=alert(1)>")
    expect(page.locator("#source img")).to_have_count(0)

    reply_to(page, "And what if he pays late?")
    assert asked[0]["thinking"]
    assert asked[1]["history"] == [{"question": QUESTION, "answer": reply.locator(".answer").inner_text()}]

    with page.expect_response(lambda response: response.request.method == "DELETE" and response.ok):
        press(page, "Remove <b>contract (2).md")
    open_citation(reply)
    expect(page.locator("#source")).to_contain_text("has been removed")
    expect(page.locator("#source mark")).to_have_text(PAYMENT)
    reply_to(page, "Who pays?")
    assert asked[2]["history"] == []


def test_a_wrongly_cited_clause_is_shown_with_the_one_that_fits(page):
    def miscite(route) -> None:
        last = json.loads(re.search(r'{"result".*', route.fetch().text())[0])
        fits = {"cited": "Clause 2", "file": "contract.md", "page": None, "location": "", "quote": PAYMENT}
        wrong = fits | {"cited": "Clause 1", "verdict": "mismatch", "quote": "within 20 days", "fits": fits}
        last["result"]["references"] = [wrong, {"cited": "Clause 9", "verdict": "missing", "quote": None}]
        route.fulfill(body=f"data: {json.dumps(last)}\n\ndata: [DONE]\n\n")

    add(page, {"contract.md": CONTRACT})
    page.route("**/documents/ask", miscite)
    reply = reply_to(page, QUESTION)
    expect(reply.locator(".caution")).to_contain_text(["Clause 1 does not say", "Clause 2 fits", "Clause 9 is not in"])
    reply.locator(".citation", has_text="within 20 days").last.click()
    expect(page.locator("#source mark")).to_have_text("within 20 days")


def test_a_sum_shows_its_working_and_its_table(page):
    add(page, {"orders.csv": b"customer,amount\nAnn,120\nBob,35\n<i>Cy,45\n"})
    reply = reply_to(page, "What is the total amount?")
    expect(reply.locator(".answer")).to_contain_text("200")
    expect(reply.locator(".working")).to_contain_text("200")
    open_citation(reply)
    expect(page.locator("#source th")).to_have_text(["customer", "amount"])
    expect(page.locator("#source td")).to_have_text(["Ann", "120", "Bob", "35", "<i>Cy", "45"])


def test_a_quote_is_marked_on_its_page_among_500(page):
    pages = [[(72, 700, f"Crate {n} of the shipment weighs {n * 7} kilograms and goes by rail.")] for n in range(500)]
    pages[376] = [(150, 300, PAYMENT)]
    drawn = []
    page.on("request", lambda request: drawn.extend(re.findall(r"pdfs/[\w-]+/(\d+)", request.url)))
    add(page, {"long.pdf": pdf(*pages)})
    reply = reply_to(page, QUESTION)
    expect(reply.locator(".notes")).to_contain_text(re.compile(r"Read \d+ of 500 passages"))
    reply.get_by_text("What was read").click()
    expect(reply.locator("details .citation", has_text="page 377")).to_be_visible()
    open_citation(reply)
    sheet, mark = page.locator(".sheet"), page.locator(".sheet mark")
    expect(sheet.get_by_alt_text("Page 377 of 500")).to_be_visible()
    expect(mark).to_be_in_viewport()

    # The mark is held against the ink of the picture under it.
    page.set_viewport_size({"width": 1280, "height": 1100})
    pixels = np.asarray(Image.open(io.BytesIO(sheet.screenshot())).convert("RGB")).astype(int)[2:-2, 2:-2]
    ink, yellow = np.argwhere(pixels[..., 0] < 150), np.argwhere(pixels[..., 0] - pixels[..., 2] > 100)
    assert (abs(np.array([ink.min(0) - yellow.min(0), yellow.max(0) - ink.max(0)]) - 4) <= 4).all()

    width = sheet.bounding_box()["width"]
    press(page, "Zoom in")
    expect(sheet).to_have_attribute("style", "width: 150%;")
    assert sheet.bounding_box()["width"] == pytest.approx(1.5 * width, rel=0.05)
    page.evaluate("() => { for (let n = 0; n < 50; n++) document.getElementById('page-on').click(); }")
    expect(sheet.get_by_alt_text("Page 427 of 500")).to_be_visible()
    expect(mark).to_have_count(0)
    page.get_by_label("Page number").fill("9999")
    page.keyboard.press("Enter")
    expect(sheet.get_by_alt_text("Page 500 of 500")).to_be_visible()
    assert drawn == ["377", "377", "378", "427", "500"]

    press(page, "Show text")
    expect(page.locator(".text mark")).to_be_in_viewport()
    expect(page.locator(".text section")).to_have_count(201)
    press(page, "Show later text")
    expect(page.locator(".text section").last).to_contain_text("Crate 499")


def test_after_a_restart_documents_are_sent_again_by_themselves(page, server):
    add(page, {"terms.pdf": pdf([(72, 700, PAYMENT)], [(72, 700, "Signed.")]), "note.txt": b"The gate is blue."})
    chips(page).first.click()
    expect(page.get_by_alt_text("Page 1 of 2")).to_be_visible()
    server.restart()
    press(page, "Next page")
    expect(page.get_by_alt_text("Page 2 of 2")).to_be_visible()
    expect(reply_to(page, QUESTION).locator("q").first).to_have_text(PAYMENT)
    drop(page, {"note.txt": b"The gate is blue."})
    expect(page.locator("#attachments li").last).to_contain_text("Ready")
    expect(chips(page)).to_have_text(["terms.pdf", "note.txt"])
    expect(page.locator("#problem")).to_be_empty()


def test_every_bad_file_is_named_and_an_unread_page_is_never_forgotten(page):
    bad = {"a.pdf": b"not one", "b.docx": b"nor this", "c.txt": b"", "d.txt": b"x" * (1 << 20)}
    damaged = pdf([(72, 700, PAYMENT)], [(72, 700, "Lost.")]).replace(
        b"/Kids [ 3 0 R 4 0 R ]", b"/Kids [ 3 0 R 0 0 R ]"
    )
    drop(page, bad | {"part.pdf": damaged})
    expect(page.locator("#problem p")).to_have_count(4)
    expect(page.locator("#attachments li")).to_have_text([re.compile("part.pdf.*Ready")])
    said = page.locator("#problem").inner_text()
    assert [name for name in bad if name not in said] == []
    assert "d.txt is too large: this server takes files of up to 0.7 MB." in said
    reply = reply_to(page, QUESTION)
    expect(page.locator("#warnings")).to_contain_text("page 2")
    expect(reply).to_contain_text(re.compile("Not read: part.pdf.*page 2"))
    expect(reply.locator(".notes")).to_contain_text("Read what could be read")


def test_stop_ends_an_upload_and_a_search_shows_its_progress(page):
    page.route("**/documents", lambda route: None, times=2)
    with page.expect_request("**/documents"):
        drop(page, {"contract.md": CONTRACT})
    with page.expect_event("requestfailed"):
        page.keyboard.press("Escape")
    expect(page.locator("#attachments")).to_contain_text("Not read yet")
    press(page, "Remove contract.md")
    with page.expect_request("**/documents"):
        drop(page, {"contract.md": CONTRACT})
    say(page, QUESTION)
    with page.expect_event("requestfailed"):
        press(page, "Stop")
    expect(page.locator("#attachments")).to_contain_text("Not read yet")
    expect(page.locator("#text")).to_have_value(QUESTION)
    hold_back(page, "documents/ask", '"stage":"prompt"')
    press(page, "Send")
    expect(page.locator("[aria-busy=true] .notes")).to_have_text(re.compile(r"Reading \d+%"))
    page.evaluate("release()")
    expect(ended(page, 0).locator("q").first).to_have_text(PAYMENT)


def test_an_encrypted_file_asks_for_its_password_and_leaves_nothing_behind(page):
    drop(page, {"locked.pdf": pdf([(72, 700, PAYMENT)], encrypt="sesame")})
    give_key(page, "wrong")
    expect(page.get_by_text("That password does not open it")).to_be_visible()
    give_key(page, "sesame")
    expect(page.locator("#warnings")).to_contain_text("not kept")
    open_citation(reply_to(page, QUESTION))
    expect(page.locator(".sheet mark")).to_be_visible()
    expect(page.locator("#chat-list a")).to_have_text("locked.pdf")
    assert not re.search("sesame|invoice|doc-", str(stored(page)))
    page.once("dialog", lambda warning: warning.accept())
    with page.expect_event("dialog"):
        page.reload()
    chips(page).click()
    expect(page.get_by_text("locked.pdf needs a password")).to_be_visible()
    press(page, "Cancel")
    expect(page.locator("#source")).to_contain_text("locked.pdf was not opened, since it needs its password.")


def test_a_library_answers_on_a_phone_and_a_changed_file_is_not_marked(browser, server, library):
    with visit(browser, server.url, **PHONE) as page:
        press(page, "Library")
        press(page, "Add")
        expect(page.locator("#attachments")).to_contain_text("Ready")
        reply = reply_to(page, QUESTION)
        expect(reply).to_contain_text("Not read: Contracts/2026/broken.docx is not a DOCX")
        open_citation(reply)
        expect(page.locator("#source:modal .sheet mark")).to_be_in_viewport()
        expect(page.locator("#source-title")).to_have_text("Contracts/2026/terms.pdf, page 1")
        assert small_targets(page) == []

        (library / "terms.pdf").write_bytes(pdf([(72, 700, "Nothing is owed.")], [(72, 700, "Signed.")]))
        press(page, "Close")
        open_citation(reply_to(page, "What is owed?"))
        expect(page.get_by_alt_text("Page 1 of 2")).to_be_visible()
        press(page, "Close")
        open_citation(reply)
        expect(page.locator("#source")).to_contain_text("The file has changed")
        expect(page.locator(".sheet mark")).to_have_count(0)


def test_a_scan_shows_findings_before_it_ends_and_gives_a_sheet(page):
    add(page, {"contract.md": CONTRACT})
    press(page, "Scan")
    page.get_by_label("Checklist").select_option("")
    page.get_by_label("What to look for").fill("Notice: A party may end the agreement by giving written notice")
    hold_back(page, "documents/scan", '"finding".*60 days of written notice')
    press(page, "Start")
    finding = page.locator("[aria-busy=true] .finding", has_text="60 days of written notice")
    expect(finding.locator("h3")).to_contain_text("Notice")
    open_citation(finding)
    expect(page.locator("#source mark")).to_contain_text("60 days of written notice")
    page.evaluate("release()")
    reply = ended(page, 0)
    header, *rows = load_workbook(io.BytesIO(downloaded(page, "Download sheet"))).active.values
    assert [row[header.index("quote")] for row in rows] == reply.locator("q").all_text_contents()


def test_a_corrected_field_is_kept_and_reaches_the_sheet(page):
    add(page, {"contract.md": CONTRACT})
    press(page, "Extract")
    page.get_by_label("Field", exact=True).fill("Days within which the Buyer shall pay each invoice")
    page.get_by_label("Type").select_option("Number")
    press(page, "Add a field")
    page.keyboard.type("Favourite colour")
    page.keyboard.press("Enter")
    reply = ended(page, 0)
    expect(reply.get_by_label("Days within")).to_have_value("45")
    expect(reply.locator("q").first).to_have_text(PAYMENT)
    reply.get_by_label("Favourite colour").fill("=blue")
    stored(page)
    page.reload()
    expect(reply).to_contain_text("Corrected by you")
    _, row = load_workbook(io.BytesIO(downloaded(page, "Download sheet"))).active.rows
    assert [(cell.value, cell.data_type) for cell in row] == [("contract.md", "s"), (45, "n"), ("=blue", "s")]
    page.locator("#chat-list button").click()
    exported = downloaded(page, "Export").decode()
    assert f"| 45 | “{PAYMENT}” — contract.md" in exported
    assert "| Favourite colour | =blue (Corrected by you) |" in exported


def test_a_contract_and_its_amendment_give_one_record_whose_list_can_be_corrected(page):
    def cited(value: str, file: str) -> dict:
        return {"value": value, "citation": {"file": file, "location": "", "quote": value, "passage": value}}

    items = [cited(value, "a.txt") for value in ("bolts; M6", "nuts", "pins")]
    field = {
        "value": ["bolts; M6", "nuts", "pins"],
        "items": items,
        "conflicts": [cited("nails", "b.txt")],
        "doubts": [],
    }
    record = {"file": "a.txt", "files": ["a.txt", "b.txt"], "fields": {"Goods": field}, "coverage": {"unread": []}}
    body = f"data: {json.dumps({'record': record})}\n\ndata: [DONE]\n\n"
    page.route("**/documents/extract", lambda route: route.fulfill(body=body))
    sent, sheets = posted(page, "/documents/extract"), posted(page, "/documents/sheet")
    add(page, {"a.txt": b"Sold: bolts; M6, nuts, pins.", "b.txt": b"Amendment: nails."})
    page.locator("#extract").press("Enter")
    page.get_by_label("Field", exact=True).fill("Goods")
    page.get_by_label("Type").select_option("List")
    page.get_by_label("Make one record").check()
    press(page, "Start")
    reply = ended(page, 0)
    assert sent[0]["together"]
    expect(page.locator("#extract")).to_be_focused()
    expect(page.locator("#announcer")).to_have_text("Records: 1")
    expect(reply.locator("caption")).to_have_text("a.txt, b.txt")
    reply.get_by_text("4 quotes").click()
    reply.get_by_text("Conflicting: nails").click()
    expect(page.locator("#source .text")).to_contain_text("Amendment: nails.")
    reply.get_by_label("Goods").fill(reply.get_by_label("Goods").input_value() + "\n\nrivets\n")
    _, row = load_workbook(io.BytesIO(downloaded(page, "Download sheet"))).active.values
    assert sheets[0]["records"][0]["fields"]["Goods"]["value"] == ["bolts; M6", "nuts", "pins", "rivets"]
    assert row == ("a.txt\nb.txt", "bolts; M6\nnuts\npins\nrivets")


def test_what_version_1_stored_still_opens(page):
    restore(page, json.loads(Path(__file__).with_name("page-store-v1.json").read_text(encoding="utf-8")))
    page.get_by_role("link", name="Hello").click()
    expect(page.locator(".user")).to_have_count(4)
    expect(page.locator("#text")).to_have_value("A draft")
    expect(page.locator(".answer").nth(1)).to_contain_text("45 days")
    expect(page.locator(".finding q").first).to_contain_text("60 days")
    expect(page.get_by_label("payment_days")).to_have_value("46")
    open_citation(page.locator(".reply").nth(1))
    expect(page.locator("#source mark")).to_have_text(PAYMENT)
    expect(page.locator("#source")).to_contain_text("60 days")
