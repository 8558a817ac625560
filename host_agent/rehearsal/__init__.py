"""`bridge-agent rehearse` runs the real agent without Slurm. A job never imports this."""
