"""How well an attacker can tell training examples from others (Song et al. 2019)."""
