"""The CPU's kernels, in C++ behind `jax.ffi`. Each op's own native.py calls them."""
