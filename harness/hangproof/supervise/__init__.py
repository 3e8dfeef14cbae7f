"""Follow a running job, and decide when there is something to report and when to end it."""
