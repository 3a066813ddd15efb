"""The selection of a search's finalists."""

from types import SimpleNamespace

import pandas as pd

from sr_moo.evaluation.objective_spec import ObjectiveSpec
from sr_moo.runs.finalist_selection import select_finalists, select_long_training_pair


def test_network_is_a_finalist_once_however_its_layers_are_grouped():
    chains = ["X_1_4_3_16 X_3_4_3_16", "X_2_4_3_16 X_2_4_3_16", "X_1_4_3_16 X_2_4_3_16", "X_2_4_3_16 X_1_4_3_16"]
    rows = pd.DataFrame(
        {
            "id": [1, 2, 3, 4],
            "architecture": [f"{chain} width=16 frame=minimal" for chain in chains],
            "psnr": [31.0, 31.0, 30.0, 30.0],
            "params": [4, 4, 3, 3],
            "multi_adds": [4, 4, 3, 3],
            "failure": None,
        }
    )
    metadata = SimpleNamespace(
        objective_spec=ObjectiveSpec.parse(),
        settings={"algorithm": "nsga2"},
        continues_training=True,
        within_limits=False,
        baselines=[rows["architecture"][1]],
        baseline_variants=[],
        parents={},
    )
    assert sorted(select_finalists(metadata, rows)["id"]) == [2, 3]


def test_long_trainings_go_to_a_baseline_and_to_the_network_that_is_still_improving():
    finalists = pd.DataFrame(
        {
            "id": [1, 2, 3, 4],
            "architecture": ["small baseline", "large baseline", "grown", "pruned"],
            "search_psnr": [29.8, 30.0, 30.0, 29.4],
            "psnr": [29.8, 30.0, 30.001, 29.9],
            "final_steps": [100, 400, 400, 100],
            "params": [1, 2, 3, 3],
            "multi_adds": [1, 2, 3, 3],
            "failure": None,
        }
    )
    metadata = SimpleNamespace(
        objective_spec=ObjectiveSpec.parse(), settings={"steps": 4}, baselines=["small baseline", "large baseline"]
    )
    assert select_long_training_pair(metadata, finalists)["id"].tolist() == [2, 4]
    metadata.baselines = []
    assert select_long_training_pair(metadata, finalists)["id"].tolist() == [4, 3]
