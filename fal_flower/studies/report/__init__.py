"""A report's page, tables and figures."""
