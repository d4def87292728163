"""Real cores with a simulated broker, runners and devices, on one thread and a virtual clock."""
