"""Matrix products with plain or quantised weights: dense, and grouped by expert."""
