"""The networks. Each takes NCHW floats in [0, 1] and returns logits."""
