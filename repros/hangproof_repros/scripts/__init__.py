"""Plain scripts. Each runs under torchrun without hangproof, and takes `--fixed`."""
