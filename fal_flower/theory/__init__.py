"""The paper's theory, measured: its bounds and its on-average stability."""
