"""`make gpu-check`: check every kernel and every family on the GPU at hand, then time steps and ops."""
