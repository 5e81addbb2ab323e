"""Many sessions at once, through an index that may be deleted at any time."""
