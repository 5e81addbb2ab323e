"""What a user writes: evals, their samples and their subjects."""
