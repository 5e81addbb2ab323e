"""The local viewer that `retold serve` runs."""
