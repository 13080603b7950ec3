"""Private: the HTTP server. Each protocol translates to `Task`s, which one runner takes through the engine."""

from gemlet.server.app import create_app
from gemlet.server.settings import Settings

__all__ = ["Settings", "create_app"]
