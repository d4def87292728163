"""What runs in an app's own processes: declaring and sending tasks, direct calls, and `reserve()`."""
