"""Recording a live agent: the log's writer, the recorder, and capture of model traffic."""
