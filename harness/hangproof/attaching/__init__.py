"""Look into a job that was started without hangproof: find its ranks, watch them, and fetch their dumps."""
