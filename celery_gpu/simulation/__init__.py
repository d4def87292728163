"""The real worker's core, run against simulated cards on a virtual clock."""

from .replay import Fleet, Outcome, Request, SimulatedModel, simulate

__all__ = ["Fleet", "Outcome", "Request", "SimulatedModel", "simulate"]
