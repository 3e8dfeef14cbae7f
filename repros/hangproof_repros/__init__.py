"""The catalogue: publicly reported hangs, each a plain script beside its fix."""
