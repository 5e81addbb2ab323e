from recording.conftest import log, serve

__all__ = ["log", "serve"]
