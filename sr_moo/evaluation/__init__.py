"""The Evaluator protocol, its records, and their cache."""

from sr_moo.evaluation.capabilities import Abilities
from sr_moo.evaluation.records import Evaluation, Evaluator, Failure, LatencyMeter, Request

__all__ = ["Abilities", "Evaluation", "Evaluator", "Failure", "LatencyMeter", "Request"]
