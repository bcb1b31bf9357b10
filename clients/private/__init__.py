"""DP-SGD on adversarial examples (Bu, Li and Zhao 2021)."""
