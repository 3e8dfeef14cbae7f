"""How a process becomes a rank, runs the user's code, and exits."""
