"""What the structure of Python source says about a line. Nothing here opens a file."""
