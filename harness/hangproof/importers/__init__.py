"""Evidence that other tools wrote, turned into the values that the judge reads."""
