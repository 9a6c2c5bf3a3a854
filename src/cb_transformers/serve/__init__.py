"""The HTTP server: OpenAI's routes for a language model, and `/predict` for a classifier."""

from .server import Limits, build_server, serve

__all__ = ["Limits", "build_server", "serve"]
