"""The run folder: what ranks write while they run, and how it is read back."""
