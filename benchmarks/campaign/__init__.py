"""Seeded faults against real jobs, and the promises that must hold after them."""
