"""The worker's ends of other processes and of the broker."""
