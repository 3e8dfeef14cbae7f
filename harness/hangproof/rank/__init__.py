"""Code that runs inside a rank. Importing this package does not import torch."""
