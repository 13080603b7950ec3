"""Private: from a message's image part to what takes its place in the prompt."""

from gemlet.media.vision import Vision

__all__ = ["Vision"]
