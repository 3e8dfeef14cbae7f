"""The process that imports torch once, forks ranks, and cleans up after them."""
