"""Where retold's own logs live."""
