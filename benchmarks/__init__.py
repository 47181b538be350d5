"""Scripts that measure. Each runs from the repository's root as `python -m benchmarks.NAME`."""
