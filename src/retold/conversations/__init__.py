"""Which conversation a request belongs to, and what it adds to that convo."""
