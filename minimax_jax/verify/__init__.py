"""Evidence that a checkpoint, under given settings and on given hardware, is numerically sound."""
