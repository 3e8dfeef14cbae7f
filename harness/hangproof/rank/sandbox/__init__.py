"""Keep the trials of a hunt from changing the user's files."""
