"""Formats that many programs write."""
