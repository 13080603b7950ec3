import base64
from email.message import EmailMessage

import pytest

from gemlet import GemletError
from gemlet.documents import read_bytes
from tests.documents.readers.pdfs import pdf


def message(subject: str, body: str, **options) -> EmailMessage:
    made = EmailMessage()
    made["From"], made["Subject"] = "王芳 <wang@example.com>", subject
    made.set_content(body, **options)
    return made


def places(data: bytes) -> list[tuple[str, str]]:
    return [(passage.location, passage.text) for passage in read_bytes(data, "a.eml").passages]


@pytest.mark.parametrize("charset", ["utf-8", "gb18030", "big5"])
@pytest.mark.parametrize("transfer", ["base64", "quoted-printable", "8bit"])
def test_headers_and_body_are_decoded(charset, transfer):
    data = message("合同" * 30, "租金五千元", charset=charset, cte=transfer).as_bytes()
    expected = [("header", f"From: 王芳 <wang@example.com>\nSubject: {'合同' * 30}"), ("line 1", "租金五千元")]
    assert places(data) == places(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")) == expected


@pytest.mark.parametrize("label", ["gb2312", "utf-8", "us-ascii", "unknown"])
def test_a_loose_or_wrong_label_changes_nothing(label):
    text = "朱镕基先生：本合同自双方签字之日起生效。"
    word = base64.b64encode(text.encode("gbk")).decode()
    data = f"To: {text}\nSubject: Re: =?{label}?B?{word}?=\nContent-Type: text/plain; charset={label}\n\n{text}"
    assert places(data.encode("gbk")) == [("header", f"To: {text}\nSubject: Re: {text}"), ("line 1", text)]


def test_the_html_alternative_is_read_once():
    made = message("Terms", "within 3045 days")
    made.add_alternative("<p>within <s>30</s>45 days", subtype="html")
    assert places(made.as_bytes())[1:] == [("paragraph 1", "within ~~30~~45 days")]


def test_flowed_lines_are_joined():
    data = b"Content-Type: text/plain; format=flowed\n\nin thirty \ndays\n-- \nAnn"
    assert places(data) == [("lines 1-3", "in thirty days\n-- \nAnn")]


def test_attachments_are_read_or_named():
    made = message("Files", "See these.")
    made.add_attachment(pdf([(50, 700, "one")]), "application", "pdf", filename="报价.pdf")
    made.add_attachment("a;b\n1;2", filename="sums.csv")
    made.add_attachment(bytes(range(256)) * 4, "application", "octet-stream", filename="tool.exe")
    made.add_attachment(message("Earlier", "The fee is 90."))
    document = read_bytes(made.as_bytes(), "a.eml")
    assert document.passages[0].text.endswith("Attachment: 报价.pdf\nAttachment: sums.csv\nAttachment: tool.exe")
    assert [(one.page, one.location, one.text) for one in document.passages[2:]] == [
        (None, "attachment 报价.pdf, page 1", "one"),
        (None, "attachment sums.csv, rows 1-2", "a\tb\n1\t2"),
        (None, "forwarded message, header", "From: 王芳 <wang@example.com>\nSubject: Earlier"),
        (None, "forwarded message, line 1", "The fee is 90."),
    ]
    [unread] = document.unread
    assert "attachment tool.exe was not read" in unread


def test_what_is_missing_is_said():
    made = message("Files", "See this.")
    made.add_attachment(b"some words " * 50, "text", "plain", filename="a.txt")
    for length in range(200, 204):
        document = read_bytes(made.as_bytes()[:-length], "a.eml")
        assert "cut short" in document.unread[0] and document.passages[-1].text.startswith("some words")
    sealed = b"Subject: a\nContent-Type: application/pkcs7-mime\n\nMIAGCSqG"
    assert "encrypted" in read_bytes(sealed, "a.eml").unread[0]
    with pytest.raises(GemletError, match="not an e-mail"):
        read_bytes(b"Just some words", "a.eml")


def test_nesting_and_attachments_are_bounded():
    wrapper = b"Subject: a\nContent-Type: message/rfc822\n\n"
    assert "inside 8 other messages" in read_bytes(wrapper * 20, "a.eml").unread[0]
    with pytest.raises(GemletError, match="nested too deeply"):
        read_bytes(wrapper * 3000, "a.eml")
    many = b"Content-Type: multipart/mixed; boundary=b\n\n" + b"--b\nContent-Disposition: attachment\n\nx\n" * 300
    document = read_bytes(many + b"--b--", "a.eml")
    assert len(document.passages) == 200 and document.unread == ["a.eml: only the first 200 attachments were read."]


def test_the_plain_body_is_read_if_the_html_one_is_empty():
    made = message("Rent", "Pay 5.")
    made.add_alternative("<html><body><p></p></body></html>", subtype="html")
    assert places(made.as_bytes())[-1] == ("line 1", "Pay 5.")
