"""The commands for a login node look at a run, save, stop, resume and clean it. A job never imports this."""
