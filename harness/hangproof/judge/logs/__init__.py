"""Judge a job by its log."""
