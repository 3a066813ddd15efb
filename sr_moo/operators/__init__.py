"""pymoo operators for block genomes. The mutations also take any problem with integer or Choice variables."""

from sr_moo.operators.archive import credit_matrix
from sr_moo.operators.credits import CreditMatrix
from sr_moo.operators.crossover import BlockCrossover
from sr_moo.operators.duplicates import NetworkDuplicateElimination
from sr_moo.operators.guided_ga import GuidedGA
from sr_moo.operators.mutation import GuidedMutation, RandomMutation
from sr_moo.operators.repair import BudgetRepair
from sr_moo.operators.sampling import BlockSampling
from sr_moo.operators.selection import RouletteSelection

__all__ = [
    "BlockCrossover",
    "BlockSampling",
    "BudgetRepair",
    "CreditMatrix",
    "GuidedGA",
    "GuidedMutation",
    "NetworkDuplicateElimination",
    "RandomMutation",
    "RouletteSelection",
    "credit_matrix",
]
