"""Two long trainings at once, in a search within limits whose candidates inherit."""

import shutil

import pytest

import sr_moo
from sr_moo.nas.long_training import LongTrainer
from sr_moo.networks.model_file import read_training_metadata
from sr_moo.reports.summary import format_summary_lines
from sr_moo.runs.run_store import RunStore

PICO_MULTI_ADDS = sr_moo.Architecture.parse("pico").cost(2).multi_adds


@pytest.fixture(scope="module")
def settings(quick_settings):
    sizes = {"steps": 1, "final_steps": 1, "population": 3, "generations": 1, "workers": 2, "budget": "5m"}
    return quick_settings | sizes | {"max_multi_adds": "4.4G", "verbose": False}


@pytest.fixture(scope="module")
def result(settings, tmp_path_factory):
    class FixedStepsTrainer(LongTrainer):  # a local class is pickled by value, so the worker has it too
        def estimate_steps(self, architecture, seconds):
            return 7 if architecture.cost(2).multi_adds == PICO_MULTI_ADDS else 5

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sr_moo.nas.final_training.LongTrainer", FixedStepsTrainer)
        return sr_moo.search(out=tmp_path_factory.mktemp("pair"), **settings)


def get_long_path(result, network_id):
    (path,) = result.folder.glob(f"models/{network_id}-long-*")
    return path


def test_baseline_and_another_network_each_train_for_their_own_steps(result):
    comparison = result.versus
    assert [comparison.baseline] == result.baselines["id"].tolist()
    for network_id, expected_steps in (comparison.baseline, 7), (comparison.network, 5):
        recorded = read_training_metadata(get_long_path(result, network_id))["settings"]
        assert (recorded["architecture"], recorded["steps"]) == (
            result.pick(network_id)["architecture"],
            expected_steps,
        )


def test_margin_and_best_model_are_from_whole_images(result, images):
    def compute_best_psnr(network_id):
        paths = result.folder.glob(f"models/{network_id}[-.]*")
        return max(sr_moo.evaluate(path, images["val"]).datasets[0].psnr for path in paths)

    scores = {
        network_id: compute_best_psnr(network_id) for network_id in (result.versus.baseline, result.versus.network)
    }
    assert result.versus.lead == pytest.approx(scores[result.versus.network] - scores[result.versus.baseline], abs=1e-3)
    assert result.pick()["id"] == result.best["id"] == max(scores, key=scores.get)
    assert sr_moo.evaluate(result, images["val"]).datasets[0].psnr == pytest.approx(max(scores.values()), abs=1e-3)
    assert "after training for the same time" in "\n".join(format_summary_lines(result))


def test_resume_without_workers_restores_the_second_training(result, settings, tmp_path):
    shutil.copytree(result.folder, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "models" / get_long_path(result, result.versus.network).name
    path.unlink()
    resumed = sr_moo.search(out=tmp_path, **settings | {"workers": 0})
    assert path.exists() and (resumed.best, resumed.versus) == (result.best, result.versus)


def test_winner_that_is_not_on_the_front_is_picked_and_its_parent_is_named(result, tmp_path):
    shutil.copytree(result.folder, tmp_path, dirs_exist_ok=True)
    dominated = result.finalists[~result.finalists["id"].isin(result.front["id"])].iloc[0]
    with RunStore(tmp_path).edit_metadata() as metadata:
        metadata.best = metadata.best.model_copy(update={"id": int(dominated["id"])})
        metadata.parents = metadata.parents | {int(dominated["id"]): "mini"}
    edited = sr_moo.load_run(tmp_path)
    assert edited.pick()["id"] == dominated["id"] and edited.model() == tmp_path / "best.safetensors"
    assert edited.pick(max_multi_adds=int(dominated["multi_adds"]))["multi_adds"] < dominated["multi_adds"]
    assert "mini" in edited.derived_from and "is not on the front" in "\n".join(format_summary_lines(edited))
