"""`hangproof doctor`: what this machine has, and whether a real all-reduce works on it."""
