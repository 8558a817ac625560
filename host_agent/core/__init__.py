"""Decides. It has no I/O, clock or threads, so a whole run can be simulated. `machine.step` is the way in."""
