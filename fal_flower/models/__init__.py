"""The networks. Each takes a batch of inputs in [0, 1] and returns logits."""
