"""From the place where ranks stopped, back to the ranks and the line that left the common path."""
