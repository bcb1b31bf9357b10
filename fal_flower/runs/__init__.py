"""Run folders: writing them safely, resuming them and reading them back."""
