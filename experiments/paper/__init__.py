"""The paper's seven figures. Each has a script, a full-scale study and a small one."""
