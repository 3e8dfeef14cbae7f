"""What the calls alone prove, with no clock: that calls cannot match, or that a wait cannot end."""
