"""Everything that a worker decides: events in, instructions out. No I/O, no clock and no threads."""
