from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from custom_losses import UNCAPTURABLE_LOSSES
from helpers import TESTS_DIRECTORY, make_photo

import sr_moo
from sr_moo.data.dataset import load_images
from sr_moo.evaluation import Request
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.networks import SRNetwork
from sr_moo.training import compiling, cuda_graphs, loop
from sr_moo.training.loop import Trainer
from sr_moo.training.patches import PatchLoader
from sr_moo.training.range_penalty import FULL_TRAINING_INTERVAL
from sr_moo.training.recipes import SEARCH_RECIPES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_gpu_psnr_matches_cpu_psnr(quick_settings):
    cpu, gpu = (
        sr_moo.TorchEvaluator(**quick_settings | {"device": device, "steps": 100})("S_2_16_16 G_4_16_16 C_2_16_16_2")
        for device in ("cpu", "cuda")
    )
    assert gpu.psnr == pytest.approx(cpu.psnr, abs=0.15)


def build_gpu_trainer(quick_settings, steps, frame="", bfloat16=True):
    evaluator = sr_moo.TorchEvaluator(**quick_settings)
    network = SRNetwork(f"S_4_16_16 G_4_16_24 C_2_16_16_2 {frame}", evaluator.scale).cuda()
    recipe = replace(evaluator.recipe, bfloat16=bfloat16)
    return Trainer(
        network,
        evaluator.images,
        recipe,
        steps,
        0,
        joint_loss=True,
        use_ema=True,
        penalty_interval=FULL_TRAINING_INTERVAL,
    )


@pytest.mark.parametrize(
    ("settings", "frame"),
    [({}, ""), ({"scale": 3}, ""), ({"loss": "ssim"}, ""), ({"scale": 4, "recipe": "paper"}, "tail=paper skip=none")],
)
def test_cuda_graph_passes_verification_in_bfloat16(quick_settings, caplog, settings, frame):
    trainer = build_gpu_trainer(quick_settings | settings, 30, frame)
    trainer.run_until(30)
    assert trainer.graph.is_verified and not caplog.records


@pytest.mark.parametrize("loss", ["fourier", torch.nn.SmoothL1Loss(beta=0.01)], ids=str)
def test_capturable_loss_trains_in_cuda_graph(quick_settings, caplog, loss):
    trainer = build_gpu_trainer(quick_settings | {"loss": loss}, 30)
    trainer.run_until(30)
    assert trainer.graph.is_verified and not caplog.records


@pytest.mark.parametrize("loss", UNCAPTURABLE_LOSSES.values(), ids=UNCAPTURABLE_LOSSES)
def test_uncapturable_loss_trains_without_cuda_graph(quick_settings, loss):
    trainer = build_gpu_trainer(quick_settings | {"loss": loss}, 30)
    initial_weights = trainer.get_state()[0].clone()
    trainer.run_until(30)
    assert trainer.graph is None or not trainer.graph.is_verified
    assert trainer.get_state()[0].isfinite().all() and not trainer.get_state()[0].equal(initial_weights)
    assert torch.rand(1, device="cuda").isfinite().all()  # a failed capture must leave the generator usable


def test_cuda_graph_matches_eager_training(quick_settings, monkeypatch, caplog):
    graphed = build_gpu_trainer(quick_settings, 30, bfloat16=False)
    initial_weights = graphed.get_state()[0].clone()
    graphed.run_until(30)
    assert graphed.graph.is_verified and not caplog.records
    monkeypatch.setattr(cuda_graphs, "is_cuda_graph_supported", lambda device: False)
    eager = build_gpu_trainer(quick_settings, 30, bfloat16=False)
    eager.run_until(30)
    assert graphed.get_state()[0].dist(eager.get_state()[0]) < 0.3 * initial_weights.dist(eager.get_state()[0])


def test_equivariant_network_trains_in_cuda_graph_and_stays_equivariant(quick_settings, tmp_path, caplog):
    architecture = "X_2_4_3_16 L_1_3_16 width=16 frame=minimal symmetry=8"
    settings = quick_settings | {"device": "cuda", "steps": 120}
    result = sr_moo.train(architecture, out=tmp_path / "m", verbose=False, **settings)
    assert result.psnr > result.bicubic_psnr + 1 and "CUDA graph" not in caplog.text
    network, image = sr_moo.load_model(result.path), torch.rand(1, 3, 9, 12)
    torch.testing.assert_close(network(image.rot90(1, (2, 3))), network(image).rot90(1, (2, 3)))


def test_training_loop_never_synchronizes_with_host(quick_settings):
    trainer = build_gpu_trainer(quick_settings, 900)
    trainer.run_until(10)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.run_until(300)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.graph.is_verified and trainer.get_state()[0].isfinite().all()


def test_group_scores_match_single_scores_without_memory_leak(quick_settings, caplog):
    evaluator = sr_moo.TorchEvaluator(**quick_settings | {"device": "cuda"})
    group = [Request(sr_moo.Architecture.parse(f"S_1_{8 + 4 * n}_8 C_1_8_8_2 width=8"), 18, 0) for n in range(8)]
    expected = [evaluator.evaluate(request).psnr for request in group]
    reserved_bytes = []
    for _ in range(25):
        assert [result.psnr for result in evaluator.evaluate_group(group)] == pytest.approx(expected, abs=0.05)
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert max(reserved_bytes[2:]) <= reserved_bytes[1] + 2**22 and not caplog.records


def test_search_starts_workers_after_parent_has_initialized_cuda(quick_settings, tmp_path):
    torch.ones(1, device="cuda")
    settings = quick_settings | {"device": "cuda", "preset": "demo", "population": 4, "generations": 2, "workers": 2}
    settings["max_multi_adds"] = "3G"
    assert sr_moo.search(out=tmp_path, **settings).history["failure"].isna().all()


@pytest.mark.parametrize(
    "model", ["S_2_16_16 C_2_16_16_2", "P_2_16 B_2_16 M_1_16 tail=muxout", "Gated_3_16", "SRes", "HRes"]
)
def test_training_upscaling_and_latency_on_gpu(quick_settings, tmp_path, model, caplog):
    blocks = TESTS_DIRECTORY.parent / "problems/blocks.py"
    path = sr_moo.train(model, out=tmp_path / "m", blocks=blocks, **quick_settings | {"device": "cuda"}).path
    assert "CUDA graph" not in caplog.text
    cpu, gpu = (
        TiledUpscaler(sr_moo.load_model(path, blocks).to(device), 32)(make_photo()) for device in ("cpu", "cuda")
    )
    assert np.abs(cpu.astype(int) - gpu).max() <= 1
    assert sr_moo.Latency(device="cuda").measure("S_2_16_16") > 0


@pytest.mark.parametrize(
    "architecture", ["S_2_16_16 C_2_16_16_2", "P_2_16 B_2_16 M_1_16", "X_2_4_3_16 width=16 frame=minimal"]
)
def test_float16_matches_bfloat16_in_cuda_graph(quick_settings, monkeypatch, caplog, architecture):
    evaluator = sr_moo.TorchEvaluator(**quick_settings | {"device": "cuda", "steps": 150, "batch": 4})
    expected = evaluator(architecture).psnr
    monkeypatch.setattr(loop, "get_native_half_dtype", lambda device: torch.float16)
    assert evaluator(architecture).psnr == pytest.approx(expected, abs=0.15) and not caplog.records


def test_allowing_tf32_does_not_change_psnr(quick_settings, monkeypatch):
    evaluator = sr_moo.TorchEvaluator(**quick_settings | {"device": "cuda", "steps": 150, "batch": 4})
    expected = evaluator("S_4_16_16").psnr
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert evaluator("S_4_16_16").psnr == pytest.approx(expected, abs=0.1)


def test_threads_capture_cuda_graphs_independently(quick_settings, caplog):
    evaluator = sr_moo.TorchEvaluator(**quick_settings | {"device": "cuda", "steps": 30})
    architectures = [f"S_2_{8 * n}_8 width=8" for n in range(1, 7)]
    with ThreadPoolExecutor(3) as threads:
        concurrent_psnrs = [result.psnr for result in threads.map(evaluator, architectures)]
    assert (
        concurrent_psnrs == pytest.approx([evaluator(architecture).psnr for architecture in architectures], abs=0.05)
        and not caplog.records
    )


def test_compiled_gated_layers_match_eager_layers_in_cuda_graph(quick_settings, monkeypatch, caplog):
    evaluator = sr_moo.TorchEvaluator(**quick_settings | {"device": "cuda", "steps": 100, "batch": 4})
    architecture = "X_2_4_3_16 width=16 frame=minimal"
    eager = evaluator(architecture).psnr
    monkeypatch.setitem(compiling._MIN_ACTIVATION_COUNT, "cuda", 0)
    assert evaluator(architecture).psnr == pytest.approx(eager, abs=0.1) and "CUDA graph" not in caplog.text


@pytest.mark.parametrize("task", [{}, {"degrade": "photo"}, {"channels": 1}])
def test_gpu_patches_match_cpu_patches(images, task):
    training_images = load_images(images["train"], images["val"], 2, 12, **task)[0]
    recipe = replace(SEARCH_RECIPES["fast"], patch=12)
    cpu, gpu = (PatchLoader(training_images, recipe, 0, torch.device(device)) for device in ("cpu", "cuda:0"))
    for step in (0, 63, 64, 300):
        torch.testing.assert_close(gpu[step], cpu[step], check_device=False)
