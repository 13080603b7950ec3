"""The routes that serve the page's own files."""

from pathlib import Path

from fastapi import APIRouter
from starlette.responses import Response

from gemlet.server.errors import ApiError

router = APIRouter(include_in_schema=False)

_PAGE = Path(__file__).parent / "page"
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data: blob:; object-src 'none'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@router.api_route("/", methods=["GET", "HEAD"])
def _index() -> Response:
    return _page_file("index.html")


@router.get("/page/{name}")
def _page_file(name: str) -> Response:
    for path in _PAGE.iterdir():
        if path.name == name and path.suffix in _MEDIA_TYPES:
            return Response(path.read_bytes(), 200, _PAGE_HEADERS, _MEDIA_TYPES[path.suffix])
    raise ApiError(404, "The chat page has no such file.")
