"""Continuous batching: `scheduler` decides what runs, `runner` runs it, and `core` joins the two."""
