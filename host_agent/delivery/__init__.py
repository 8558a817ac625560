"""Brings the client into each kind of container, and clears up after pyxis."""
