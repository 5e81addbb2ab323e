"""Sessions for people to read. Text from a log stays text in every medium."""
