"""Bounds on a network's logits over a box of inputs, for certificates and to train for them."""
