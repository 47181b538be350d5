"""The hot ops of the MiniMax models: arrays in, arrays out. Each op has its own subpackage."""
