"""One job on many releases: environments, the matrix, baselines and bisection."""
