"""Many runs at once, and reports on them."""
