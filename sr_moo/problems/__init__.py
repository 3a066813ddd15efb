"""The pymoo Problems."""

from sr_moo.problems.slots import SlotProblem
from sr_moo.problems.super_resolution import ConstrainedSRProblem, SRProblem
from sr_moo.problems.table import TableProblem

__all__ = ["ConstrainedSRProblem", "SRProblem", "SlotProblem", "TableProblem"]
