import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import FakeEvaluator, format_cli_options

import sr_moo
from sr_moo.images import ssim
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.reports import plot_front


class InverseSsimEvaluator(FakeEvaluator):
    """An evaluator whose SSIM decreases as its PSNR increases."""

    objective = "ssim"

    def evaluate(self, request):
        evaluation = super().evaluate(request)
        return replace(evaluation, ssim=1 - evaluation.psnr / 100)


def test_search_maximizes_ssim_and_not_psnr(tmp_path):
    settings = {"out": tmp_path, "space": "tiny", "algorithm": "ga", "final_steps": 2, "verbose": False}
    result = sr_moo.search(evaluator=InverseSsimEvaluator(), **settings)
    assert result.pick()["ssim"] == result.front["search_ssim"][0] == result.history["ssim"].max()
    assert result.pick()["psnr"] == result.history["psnr"].min()
    assert plot_front(result).get_ylabel() == "Validation SSIM"
    evaluator = InverseSsimEvaluator()
    assert sr_moo.search(evaluator=evaluator, **settings).front.equals(result.front) and not evaluator.calls


def test_evaluator_without_ssim_raises(tmp_path):
    evaluator = FakeEvaluator()
    evaluator.objective = "ssim"
    with pytest.raises(sr_moo.RunError, match="returned no 'ssim'"):
        sr_moo.search(out=tmp_path, space="tiny", evaluator=evaluator, verbose=False)


def test_search_scores_and_retrains_by_ssim(quick_settings, tmp_path, cli):
    run = tmp_path / "run"
    settings = format_cli_options(quick_settings | {"population": 2, "generations": 1, "workers": 0})
    settings += ["--max-params", "5K"]
    assert "SSIM" in cli("search", "--out", run, "--objective", "ssim", *settings).stdout
    result = sr_moo.load_run(run)
    assert result.settings["recipe loss"] == "ssim"
    crops, best = sr_moo.TorchEvaluator(**quick_settings).crops, result.pick()
    upscaler = TiledUpscaler(sr_moo.load_model(result.model_path(best["id"])))
    expected = np.mean([ssim(upscaler(lr), hr, 2) for lr, hr in zip(crops.lr, crops.hr, strict=True)])
    assert best["ssim"] == pytest.approx(expected, abs=1e-4) and best["ssim"] > result.bicubic_score
    assert "objective was 'ssim'" in cli("search", "--out", run, *settings, status=2).stderr
    output = cli("train", "--from", run, "--out", tmp_path / "model", "--json", *format_cli_options(quick_settings))
    assert 0.8 < json.loads(output.stdout)["ssim"] < 1
