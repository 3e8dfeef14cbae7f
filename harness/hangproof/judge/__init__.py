"""History in, diagnosis out. Nothing here starts a process or reads a clock."""
