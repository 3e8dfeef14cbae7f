"""Search for hangs that have not happened yet: many runs of one job, each with other faults."""
