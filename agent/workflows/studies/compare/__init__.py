"""`compare` and `run --repeat`: is that difference real?"""

from agent.workflows.studies.compare.record import Comparison
from agent.workflows.studies.compare.request import compare, repeat

__all__ = ["Comparison", "compare", "repeat"]
