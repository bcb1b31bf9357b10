"""Reading CSV and Parquet files, and tables in memory."""
