"""Evals: run a subject on samples, save each case as it ends, and give a verdict."""
