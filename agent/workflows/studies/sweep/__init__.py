"""`sweep`: one program over a grid of settings, with one note for all its points."""

from agent.workflows.studies.sweep.note import renew, settle
from agent.workflows.studies.sweep.record import Sweep, SweepStopped
from agent.workflows.studies.sweep.study import sweep

__all__ = ["Sweep", "SweepStopped", "renew", "settle", "sweep"]
