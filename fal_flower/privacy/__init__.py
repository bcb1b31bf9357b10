"""Differential privacy: its accounting, what a run states of it, and a site's ledger."""
