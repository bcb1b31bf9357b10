"""Stronger attacks on a trained model, with checks for gradient masking."""
