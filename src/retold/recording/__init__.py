"""Recording a session as it happens."""
