"""The back end for a model behind an OpenAI-compatible server. docs/servers.md describes it."""

from genexp.backends.server.backend import ServerBackend

__all__ = ["ServerBackend"]
