"""Values only: nothing here does I/O or knows a file format or a provider."""
