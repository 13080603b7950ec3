"""File parts in messages and the routes under /documents, against a real process; and the limits on uploads."""

import asyncio
import base64
import json
import threading
from dataclasses import asdict
from pathlib import Path

import pytest

import gemlet
from gemlet.documents import Document, Passage, Reader, read_bytes
from gemlet.server.errors import ApiError
from gemlet.server.files import Parser, file_text
from gemlet.server.uploads import Uploads
from tests.homes import stored_files
from tests.server.serving import in_process, in_thread, wait_for

OTHER_KEY = "second-key"
NOTE = "The gate code is 4821. The office closes at six."


def encoded(data: bytes, media_type: str = "") -> str:
    return f"data:{media_type};base64," * bool(media_type) + base64.b64encode(data).decode()


def pdf(*pages: str) -> bytes:
    """Without a cross-reference table, which readers rebuild."""
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    for text in pages:
        drawing = f"BT /F 12 Tf 72 400 Td ({text}) Tj ET"
        objects.append(f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]{font}/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream")
    body = "".join(f"{number} 0 obj\n{one}\nendobj\n" for number, one in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF\n".encode()


@pytest.fixture(scope="module")
def server(smollm):
    with in_process(smollm, "--api-key", OTHER_KEY) as served:
        yield served


@pytest.fixture
def http(server):
    return server.http


def upload(http, text: str, **options) -> str:
    body = {"filename": "note.txt", "file_data": encoded(text.encode())}
    return http.post("/documents", json=body, **options).json()["id"]


def events(response) -> list[dict]:
    *lines, last = (line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: "))
    assert last == "[DONE]"
    return [json.loads(line) for line in lines]


def chat(http, *parts: dict):
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 4, "temperature": 0}
    return http.post("/v1/chat/completions", json=body)


def text_of(file: dict) -> str:
    return file_text(asyncio.run(Parser().read(file, lambda: False)))


def test_a_file_becomes_its_text_with_its_pages():
    text = text_of({"filename": "a\nb.pdf", "file_data": encoded(pdf("Rent is due monthly.", "Pets are allowed."))})
    wanted = ["Document: a b.pdf", "[Page 1]", "Rent is due monthly.", "[Page 2]", "Pets are allowed."]
    assert text.split("\n\n") == [*wanted, "[End of document]", ""]


def test_a_nameless_file_is_known_by_its_media_type_and_may_be_in_any_encoding():
    text = text_of({"file_data": encoded("<p>违约金<b>5000</b>元</p>".encode("utf-16"), "text/html")})
    assert "\n违约金5000元\n" in text


def test_a_file_part_gives_the_reply_that_its_text_gives_in_every_protocol(http):
    data, question = encoded(pdf(NOTE), "application/pdf"), "What is the gate code?"
    file = {"filename": "note.pdf", "file_data": data}
    asking = {"type": "text", "text": question}
    typed = {"type": "text", "text": f"Document: note.pdf\n\n[Page 1]\n\n{NOTE}\n\n[End of document]\n\n"}
    plain = chat(http, typed, asking).json()
    wanted = plain["choices"][0]["message"]["content"], plain["usage"]["prompt_tokens"]

    got = chat(http, {"type": "file", "file": file}, asking).json()
    assert (got["choices"][0]["message"]["content"], got["usage"]["prompt_tokens"]) == wanted

    turn = {"role": "user", "content": [{"type": "input_file", **file}, {"type": "input_text", "text": question}]}
    got = http.post("/v1/responses", json={"input": [turn], "max_output_tokens": 4, "temperature": 0}).json()
    assert (got["output"][0]["content"][0]["text"], got["usage"]["input_tokens"]) == wanted

    source = {"type": "base64", "media_type": "application/pdf", "data": data.partition(",")[2]}
    turn = {"role": "user", "content": [{"type": "document", "source": source, "title": "note.pdf"}, asking]}
    got = http.post("/v1/messages", json={"messages": [turn], "max_tokens": 4, "temperature": 0}).json()
    read = got["usage"]["input_tokens"] + got["usage"]["cache_read_input_tokens"]
    assert (got["content"][0]["text"], read) == wanted


def test_paths_urls_and_damaged_files_are_refused(http, server, tmp_path: Path):
    (path := tmp_path / "secret.txt").write_text("secret words")
    for file, cause in [
        ({"file_data": str(path)}, "base64"),
        ({"file_data": path.as_uri()}, "base64"),
        ({"file_data": f"{server.url}/health"}, "base64"),
        ({"file_id": "file-1"}, "file_data"),
        ({"filename": str(path), "file_data": ""}, "is empty"),
        ({"filename": "a.txt", "file_data": encoded(b" \n")}, "no text"),
        ({"filename": "a.pdf", "file_data": encoded(b"%PDF-1.4 broken")}, "a.pdf"),
        ({"filename": ["a"], "file_data": encoded(b"a")}, "name"),
    ]:
        for response in (chat(http, {"type": "file", "file": file}), http.post("/documents", json=file)):
            assert response.status_code == 400
            assert cause in response.json()["error"]["message"]


def test_reading_ahead_serves_the_question_and_the_answer_is_pythons(http, smollm):
    body, question = {"documents": [upload(http, NOTE)]}, "What is the gate code?"
    ahead = events(http.post("/documents/read", json=body))[-1]["progress"]
    got = events(http.post("/documents/ask", json=body | {"question": question, "max_tokens": 8}))
    reading = next(event["progress"] for event in got if event["progress"]["stage"] == "prompt")
    assert reading["done"] >= ahead["total"] - 16  # all but the end of the turn
    wanted = Reader(gemlet.load(smollm), read_bytes(NOTE.encode(), "note.txt")).ask(question, max_tokens=8)
    assert got[-1]["result"] == asdict(wanted) | {"model": got[-1]["result"]["model"]}
    assert "".join(event.get("text", "") for event in got) == wanted.answer


def test_keys_share_neither_uploads_nor_what_was_read(http):
    text, other = "Parcels go to the side door.", {"x-api-key": OTHER_KEY}
    body = {"documents": [mine := upload(http, text)]}
    assert http.post("/documents/read", json=body, headers=other).status_code == 404
    assert http.delete(f"/documents/{mine}", headers=other).status_code == 404
    assert http.post("/documents/read", json=body, headers={"x-api-key": "wrong"}).status_code == 401
    events(http.post("/documents/read", json=body))
    assert http.delete(f"/documents/{mine}").status_code == 200
    assert http.post("/documents/ask", json=body | {"question": "Where?"}).status_code == 404
    theirs = {"documents": [upload(http, text, headers=other)]}
    assert events(http.post("/documents/read", json=theirs, headers=other))[0]["progress"]["done"] == 0


def test_a_client_that_leaves_stops_the_reading(smollm):
    def next_progress(http, body: dict) -> dict:
        with http.stream("POST", "/documents/read", json=body) as response:
            line = next(line for line in response.iter_lines() if line.startswith("data: "))
        wait_for(lambda: "gemlet-documents" not in [thread.name for thread in threading.enumerate()])
        return json.loads(line.removeprefix("data: "))["progress"]

    with in_thread(gemlet.load(smollm)) as served:
        body = {"documents": [upload(served.http, NOTE * 300)]}
        total = next_progress(served.http, body)["total"]
        assert next_progress(served.http, body)["done"] < total / 2


def test_files_stay_off_the_disk_where_other_long_prompts_go(smollm, gemlet_home, monkeypatch):
    monkeypatch.setattr("gemlet.engine.snapshot_policy.LEAST_ON_DISK", 256)
    model, text = gemlet.load(smollm), NOTE * 18
    before = stored_files(gemlet_home)
    with in_thread(model) as served:
        http = served.http
        events(http.post("/documents/read", json={"documents": [upload(http, text)]}))
        assert chat(http, {"type": "file", "file": {"file_data": encoded(text.encode())}}).status_code == 200
        assert stored_files(gemlet_home) == before
        chat(http, {"type": "text", "text": text})
    assert stored_files(gemlet_home) > before


def test_uploads_keep_to_their_budget_for_each_key_and_expire():
    def document(size: int) -> Document:
        return Document("a.txt", [Passage("a" * size, None, "")])

    def held(uploads: Uploads, tenant: str, *ids: str) -> list[bool]:
        def holds(one: str) -> bool:
            try:
                return bool(uploads.use(tenant, one))
            except ApiError:
                return False

        return [holds(one) for one in ids]

    async def scenario() -> None:
        uploads = Uploads(most_bytes=10_000, most_documents=3)
        theirs = uploads.add("other", document(9000))
        first, second = (uploads.add("key", document(4000)) for _ in range(2))
        uploads.use("key", first)
        third = uploads.add("key", document(4000))
        with pytest.raises(ApiError, match="over the limit of 10,000 bytes"):
            uploads.add("key", document(10_000))
        assert held(uploads, "key", first, second, third) == [True, False, True]
        small = [uploads.add("key", document(1)) for _ in range(2)]
        assert held(uploads, "key", first, third, *small) == [False, True, True, True]
        assert held(uploads, "other", theirs) == [True]

        fleeting = Uploads(idle_seconds=0)
        gone = fleeting.add("key", document(1))
        await asyncio.sleep(0.001)
        assert held(fleeting, "key", gone) == [False]

    asyncio.run(scenario())
