"""Recording a training run, and reading the record."""
