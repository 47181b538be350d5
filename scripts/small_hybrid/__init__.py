"""The making of the small hybrid that `demo --offline` runs."""
