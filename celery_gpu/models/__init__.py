"""`@gpu_model`, and what a declaration says."""
