"""Live chat in an app's own front end: the fetch API and its streams."""
