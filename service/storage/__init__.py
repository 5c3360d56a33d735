"""What the service keeps: rows in SQLite or PostgreSQL, files in a folder or on S3."""
