"""Copies the state of one step into host memory, so that a thread can write it while training goes on."""
