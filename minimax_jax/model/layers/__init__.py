"""The modules that a layer is made of."""
