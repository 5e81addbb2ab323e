"""Scorers and their verdicts. `retold.scorers` lists the built-in ones."""
