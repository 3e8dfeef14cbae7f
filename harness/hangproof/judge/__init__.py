"""A history in, a finding out. Nothing here changes its input, opens a file, reads a clock or writes a sentence."""
