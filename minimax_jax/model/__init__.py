"""The model as Flax NNX modules, whose attributes spell the checkpoint's tensor names.

Every module below `MiniMax` runs inside one `shard_map`. It sees its own device's slice of each weight, and the
collectives are the ones that it writes. Activations are float32, and are narrowed only on their way into a product.
"""
