"""What a worker records and tells of its own work."""
