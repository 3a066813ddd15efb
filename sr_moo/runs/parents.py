"""The record of the model from which each network of a run inherited its weights."""

from sr_moo.evaluation import Abilities
from sr_moo.problems import SRProblem
from sr_moo.runs.run_store import RunStore


def record_parents(store: RunStore, problem: SRProblem) -> None:
    """Record in `store` the parent that the evaluator of `problem` uses for each candidate that has none recorded."""
    capabilities = Abilities.from_evaluator(problem.evaluator)
    if capabilities.get_parent is None or not capabilities.parent_architectures:
        return
    architectures = store.get_architectures()
    with store.edit_metadata() as metadata:
        new_parents = {
            network_id: capabilities.get_parent(problem.space.parse(text))
            for network_id, text in architectures.items()
            if network_id not in metadata.parents
        }
        metadata.parents |= {network_id: parent for network_id, parent in new_parents.items() if parent}
