"""Certificates: lower bounds on robust accuracy, beside the upper bounds that attacks give."""
