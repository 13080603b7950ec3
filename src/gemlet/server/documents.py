"""The routes under /documents. Those here need no model: they take files in, and show them again."""

import asyncio
import hashlib
from functools import lru_cache
from typing import Annotated

from fastapi import APIRouter, Query, Request
from starlette.responses import Response

from gemlet.documents.parse_pool import Run
from gemlet.server import questions, reviews
from gemlet.server.errors import ApiError, json_response
from gemlet.server.events import watch_disconnect
from gemlet.server.files import contents
from gemlet.server.libraries import libraries_of
from gemlet.server.protocols.payloads import Payload
from gemlet.server.service import CurrentService
from gemlet.server.uploads import Pdf, uploads_of

MOST_WIDTH = 3000  # of a page's picture, in pixels
_BESIDE_FILE_BYTES = 4096  # of a request's body: the file's name, a password and the JSON around them
_NOT_STORED = {"Cache-Control": "no-store"}  # a browser would keep a page's picture on its disk

# With replicas, the front answers these itself. It passes the others on, with the uploads that they name.
front_router = APIRouter()
FORWARDED_PATHS = ("/documents/read", "/documents/ask", "/documents/scan", "/documents/extract")


class UploadRequest(Payload):
    file_data: str
    filename: str | None = None
    password: str | None = None


class TextRequest(Payload):
    document: str = ""
    library: str | None = None
    file: str = ""


class PdfRequest(Payload):
    file_data: str | None = None
    filename: str | None = None
    password: str | None = None
    library: str | None = None
    file: str = ""


@front_router.get("/documents/setup")
async def setup(request: Request, service: CurrentService) -> Response:
    answer = {
        "libraries": list(libraries_of(request).by_name),
        "most_file_bytes": max(0, service.settings.most_body_bytes - _BESIDE_FILE_BYTES) // 4 * 3,
        "store": await asyncio.to_thread(_store_name, request.state.tenant),
    }
    return json_response(answer, headers=_NOT_STORED)


@lru_cache
def _store_name(tenant: str) -> str:
    """Where a browser keeps this key's conversations, so it must never change.

    The name stays on the browser's disk. A slow hash makes guessing the key from it expensive.
    """
    return hashlib.scrypt(tenant.encode(), salt=b"gemlet page", n=1 << 14, r=8, p=1, dklen=16).hex()


@front_router.post("/documents")
async def upload(body: UploadRequest, request: Request, service: CurrentService) -> Response:
    with service.admit(), watch_disconnect(request.receive) as disconnect:
        document = await service.parser.read(body.model_dump(), disconnect.done, body.password)
    held = uploads_of(request).add(request.state.tenant, document)
    return json_response({"id": held, "file": document.file, "warnings": document.warnings, "unread": document.unread})


@front_router.delete("/documents/{upload}")
async def forget(upload: str, request: Request, service: CurrentService) -> Response:
    uploads_of(request).remove(request.state.tenant, upload)
    service.read_ahead.forget(upload)
    return json_response({"id": upload, "deleted": True})


@front_router.post("/documents/text")
async def text(body: TextRequest, request: Request, service: CurrentService) -> Response:
    with service.admit():
        if body.library is None:
            document = uploads_of(request).use(request.state.tenant, body.document)
        else:
            library = libraries_of(request).find(body.library)
            with watch_disconnect(request.receive) as disconnect:
                document = await service.parser.call(lambda _: library.document(body.file), disconnect.done)
        passages = [{"text": one.text, "page": one.page, "location": one.location} for one in document.passages]
        answer = {"file": document.file, "passages": passages, "warnings": document.warnings}
        return await asyncio.to_thread(json_response, answer)


@front_router.post("/documents/pdfs")
async def open_pdf(body: PdfRequest, request: Request, service: CurrentService) -> Response:
    from gemlet.documents.readers.pdf.drawing import count_pages  # PDFium is not needed before

    pdfs = uploads_of(request).pdfs
    library = None if body.library is None else libraries_of(request).find(body.library)

    def work(run: Run) -> Pdf:
        if library:
            data, name = library.contents(body.file, pdfs.most_bytes), body.file
        else:
            data, name = contents(body.model_dump())
        return Pdf(data, name, body.password, run(count_pages, data, name, body.password))

    with service.admit(), watch_disconnect(request.receive) as disconnect:
        pdf = await service.parser.call(work, disconnect.done)
    return json_response({"id": pdfs.put(request.state.tenant, pdf, len(pdf.data), pdf.name), "pages": pdf.pages})


@front_router.get("/documents/pdfs/{upload}/{page}")
async def pdf_page(
    upload: str,
    page: int,
    request: Request,
    service: CurrentService,
    width: Annotated[int, Query(ge=1, le=MOST_WIDTH)] = 1200,
) -> Response:
    from gemlet.documents.readers.pdf.drawing import draw_page

    pdf = uploads_of(request).pdfs.use(request.state.tenant, upload)
    if not 1 <= page <= pdf.pages:
        raise ApiError(404, f"{pdf.name} has pages 1 to {pdf.pages:,}.", "page_not_found")
    with service.admit(), watch_disconnect(request.receive) as disconnect:
        picture = await service.parser.call(
            lambda run: run(draw_page, pdf.data, pdf.name, pdf.password, page, width), disconnect.done
        )
    return Response(picture, headers=_NOT_STORED, media_type="image/png")


@front_router.delete("/documents/pdfs/{upload}")
async def forget_pdf(upload: str, request: Request) -> Response:
    uploads_of(request).pdfs.remove(request.state.tenant, upload)
    return json_response({"id": upload, "deleted": True})


router = APIRouter()
router.include_router(front_router)
router.include_router(questions.router)
router.include_router(reviews.router)
