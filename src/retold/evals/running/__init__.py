"""From an eval to a saved one."""
