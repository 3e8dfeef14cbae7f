"""Read what a job and its launcher printed."""
