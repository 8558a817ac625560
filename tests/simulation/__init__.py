"""The agent's real core in a seeded model of Slurm, on a fake clock."""
