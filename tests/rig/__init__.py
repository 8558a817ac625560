"""Real Slurm clusters and container runtimes for tests and benchmarks. Run scripts/install-test-tools first."""
