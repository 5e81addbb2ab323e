"""Serving sessions over HTTP: the chat API, its live streams and the viewer."""
