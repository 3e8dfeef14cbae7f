"""Start a job's processes, and leave none behind."""
