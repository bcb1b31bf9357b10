"""Preparing a federation of a SuperLink and SuperNodes."""
