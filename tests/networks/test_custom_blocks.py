import json
import pickle
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from helpers import TESTS_DIRECTORY, format_cli_options, make_photo
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import sr_moo
from sr_moo import Architecture, InputError, ModuleBlocks, SearchSpace
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.networks import SRNetwork, save_model
from sr_moo.networks.custom_blocks import verify_block_definitions
from sr_moo.networks.fvcore_import import FlopCountAnalysis
from sr_moo.problems import SRProblem
from sr_moo.space import Cost

EXAMPLE_BLOCKS_FILE = TESTS_DIRECTORY.parent / "problems/blocks.py"


class ConvBlock(nn.Module):
    """A 3x3 convolution, followed by `combine(input, output)`."""

    def __init__(self, inputs, out, combine, padding=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, out, 3, padding=padding)
        self.combine = combine

    def forward(self, x):
        return self.combine(x, self.conv(x))


def make_block_type(combine, **options):
    return ModuleBlocks(lambda inputs, out: ConvBlock(inputs, out, combine, **options), name="Custom", out=8)


def build_custom_network(blocks):
    return SRNetwork(Architecture.parse("Custom_8 width=8", blocks)).eval()


def make_pooling(window_size):
    def combine(x, y):
        coarse = functional.max_pool2d(y, window_size, ceil_mode=True)
        return functional.interpolate(coarse, scale_factor=window_size)[..., : x.shape[2], : x.shape[3]]

    return combine


def make_thresholded_gate(gain):
    def apply_gate(x, y):
        global_mean = y.view(len(y), 8, -1).mean((1, 2)).view(-1, 1, 1, 1)
        return y * (gain * global_mean - 20).relu().sigmoid()

    return apply_gate


def test_every_command_accepts_blocks_file(quick_settings, tmp_path, cli):
    source = shutil.copy(EXAMPLE_BLOCKS_FILE, tmp_path / "custom.py")
    study = tmp_path / "study.toml"
    study.write_text('[space]\nbase = "tiny"\nkinds = ["gated_3_16", "Gated_5_24"]\nslots = 2\nwidth = 16')
    run, model, blocks = tmp_path / "run", tmp_path / "model", ["--blocks", source]
    options = format_cli_options(quick_settings)
    search = "search", study, "--out", run, *options, "--population", 2, "--max-params", "20K", *blocks
    cli(*search, "--generations", 1, "--workers", 1)
    cli(*search, "--generations", 2, "--workers", 0, "--final-steps", 3)
    result = sr_moo.load_run(run)
    assert len(result.history) > 2
    assert result.failures.empty
    assert result.history["params"].max() < 20_000
    assert all(result.history["credits"].map(len))
    assert result.final_steps == 3

    text = cli("pick", run, *blocks).stdout.strip()
    assert json.loads(cli("cost", text, "--json", *blocks).stdout)["multi_adds"] == result.pick()["multi_adds"]
    cli("report", run)
    assert "holds custom blocks: Gated" in (run / "report.html").read_text()
    cli("report", run, *blocks)
    assert "Effective filters" in (run / "report.html").read_text()
    cli("train", "--from", run, "--out", model, *options, *blocks)
    image = next(quick_settings["val"].iterdir())
    model_commands = [
        ("evaluate", model, quick_settings["val"]),
        ("upscale", model, image, "--out", tmp_path / "large.png"),
        ("export", model, "--out", tmp_path / "model.onnx"),
        ("filters", model, image, "--out", tmp_path / "filters.png"),
    ]
    for command in model_commands:
        assert "type 'Gated'" in cli(*command, status=2).stderr
        cli(*command, *blocks)

    source.write_text(source.read_text().replace("def forward", "# a comment\n    def forward"))
    cli(*search, "--generations", 2, "--workers", 0)
    source.write_text(source.read_text().replace("sigmoid", "tanh"))
    assert "the definition of Gated was" in cli(*search, status=2).stderr
    assert "another definition" in cli(*model_commands[0], *blocks, status=2).stderr


def test_changed_dependency_invalidates_cached_scores(quick_settings, tmp_path):
    slope = [0.1]
    blocks = make_block_type(lambda x, y: functional.leaky_relu(y, slope[0]))

    def count_trainings():
        space = SearchSpace([blocks], slots=1, min_active=1, width=8)
        problem = SRProblem(sr_moo.TorchEvaluator(**quick_settings, cache=tmp_path), space, workers=0)
        problem.evaluate(space.encode("Custom_8"))
        return problem.runner.training_count

    assert [count_trainings(), count_trainings()] == [1, 0]
    slope[0] = 0.2
    assert count_trainings() == 1
    architecture = Architecture.parse("Custom_8 width=8", blocks)
    architecture.compute_definition_digests()
    slope[0] = 0.3
    with pytest.raises(sr_moo.RunError, match="has changed"):
        verify_block_definitions(architecture)


class FixedFilterBlock(nn.Module):
    def __init__(self, width, taps, swapped=False):
        super().__init__()
        self.register_buffer("taps", torch.tensor(taps).float().expand(width, 1, 3, 3).clone(), persistent=False)
        self.one = nn.Parameter(torch.ones(1))
        self.zero = nn.Parameter(torch.zeros(1))
        self.swapped = swapped

    def forward(self, x):
        a, b = (self.zero, self.one) if self.swapped else (self.one, self.zero)
        return a * x + b * functional.conv2d(x, self.taps, padding=1, groups=8)


def test_digest_depends_on_buffers_and_weight_usage():
    variants = [([1, 0, -1],), ([-1, 0, 1],), ([[1], [0], [-1]],), ([1, 0, -1], True), ([1, 0, -1],)]
    types = [
        ModuleBlocks(lambda width, args=args: FixedFilterBlock(width, *args), name="Custom", out=8) for args in variants
    ]
    digests = [block_type.kinds()[0].definition(8) for block_type in types]
    assert len(set(digests)) == 4
    assert digests[0] == digests[-1]


def test_module_next_to_blocks_file_is_reloaded_and_pickled_by_value(tmp_path):
    (tmp_path / "blocks.py").write_text(
        "import parts, sr_moo\nCUSTOM = sr_moo.ModuleBlocks(lambda width: parts.layer(width), name='Custom', out=8)"
    )
    for kernel in (1, 11):
        source = f"from torch import nn\nlayer = lambda width: nn.Conv2d(width, width, {kernel}, padding={kernel // 2})"
        (tmp_path / "parts.py").write_text(source)
        pickled = pickle.dumps(Architecture.parse("Custom_8 width=8", tmp_path / "blocks.py"))
        (tmp_path / "parts.py").unlink()
        assert pickle.loads(pickled).compute_block_costs(2)[0].weights == 64 * kernel**2


def test_module_valued_hyperparameter_is_not_trained(quick_settings, tmp_path):
    activation = nn.PReLU()
    blocks = ModuleBlocks(lambda width, act: nn.Sequential(act), name="Custom", act=[activation], out=8)
    sr_moo.train(Architecture(tuple(blocks.kinds()), width=8), out=tmp_path / "model", verbose=False, **quick_settings)
    assert activation.weight.item() == 0.25


def test_too_small_patch_is_rejected(quick_settings, tmp_path):
    blocks = make_block_type(lambda x, y: functional.interpolate(functional.max_pool2d(y, 15), x.shape[2:]))
    for entry_point in (partial(sr_moo.train, "Custom_8"), partial(sr_moo.search, space="tiny")):
        with pytest.raises(InputError, match="larger patch than 12"):
            entry_point(out=tmp_path / "out", blocks=blocks, **quick_settings)


def test_fused_attention_cost_equals_matmul_cost():
    fused = make_block_type(lambda x, y: functional.scaled_dot_product_attention(y, y, y))
    unfused = make_block_type(lambda x, y: y @ y.mT @ y)
    assert fused.kinds()[0].cost(8, 4) == unfused.kinds()[0].cost(8, 4)


@pytest.mark.parametrize("combine", [lambda x, y: x + y.sigmoid(), make_pooling(7), lambda x, y: y @ y.mT @ y])
def test_cost_matches_fvcore_at_full_size(combine):
    (config,) = make_block_type(combine).kinds()
    analysis = FlopCountAnalysis(config.module(8), torch.zeros(1, 8, 180, 320)).unsupported_ops_warnings(False)
    assert (config.cost(8, 4).multi_adds, config.cost(8, 4).params) == (analysis.total(), 8 * 8 * 9 + 8)


class MatmulBlock(nn.Module):
    def __init__(self, width, product):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(width))
        self.product = product
        self.last = nn.Identity()

    def forward(self, x):
        return self.product(self.last(self.weight.T), x)


@pytest.mark.parametrize(
    ("product", "conv_count"),
    [
        (lambda w, x: (w @ x.transpose(1, 2)).transpose(1, 2), 1),
        (lambda w, x: (x.movedim(1, -1) @ w).movedim(-1, 1), 1),
        (lambda w, x: (w.expand(3, 1, 1, -1, -1) @ x.transpose(1, 2)).sum(0).transpose(1, 2), 3),
        (lambda w, x: torch.einsum("oi,nihw->nohw", w, x), 1),
        (lambda w, x: torch.einsum("nihw,oi,po->nphw", x, w, w), 2),
    ],
)
def test_matmul_with_weights_costs_same_as_pointwise_conv(product, conv_count):
    (config,) = ModuleBlocks(lambda width: MatmulBlock(width, product), name="Custom", out=16).kinds()
    with FlopCounterMode(display=False) as torch_counter:
        config.module(16)(torch.zeros(1, 16, 36, 64))
    assert config.cost(16, 2).multi_adds == conv_count * 58_982_400 == 100 * torch_counter.get_total_flops() // 2


def test_digest_depends_on_arguments_and_writes_but_not_syntax():
    def zero_channel(x, y, channel):
        y[:, channel] = 0
        return y

    def compute_digest(combine):
        return make_block_type(combine).kinds()[0].definition(8)

    variants = [
        lambda x, y: y,
        lambda x, y: x + y,
        lambda x, y: y + y,
        lambda x, y: (x + y, y)[1],
        lambda x, y: y.mT.mT,
        lambda x, y: y.softmax(dim=1),
        lambda x, y: y.softmax(dim=2),
        lambda x, y: zero_channel(x, y, 0),
        lambda x, y: zero_channel(x, y, slice(0, 2)),
        lambda x, y: y * torch.tensor(np.arange(2000.0) * (np.arange(2000) != 900)).mean(),
        lambda x, y: y * torch.tensor(np.arange(2000.0) * (np.arange(2000) != 901)).mean(),
        lambda x, y: y * torch.from_numpy(np.zeros(1, "f")),
        lambda x, y: y * torch.from_numpy(np.ones(1, "f")),
    ]
    assert len(set(map(compute_digest, variants))) == len(variants)
    assert compute_digest(lambda x, y: y.tanh()) == compute_digest(lambda a, b: torch.tanh(b) if b.shape[0] else a)


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        (make_block_type(lambda x, y: y if torch.jit.is_tracing() else y @ y.mT @ y), "where torch counts"),
        (make_block_type(lambda x, y: y, padding=0), r"must return \(2, 8, 32, 32\), got \(2, 8, 30, 30\)"),
        (make_block_type(lambda x, y: (x, y)), "got a tuple"),
        (make_block_type(lambda x, y: y, padding="same"), "as free: aten::_convolution_mode. Give convolutions"),
        (make_block_type(lambda x, y: torch.fft.fft2(y).real), "as free: aten::fft_fft2"),
        (
            make_block_type(lambda x, y: functional.pixel_shuffle(functional.pixel_unshuffle(y, 2), 2)),
            "must accept any size",
        ),
        (make_block_type(lambda x, y: functional.dropout(y)), "consumes random numbers"),
        (make_block_type(lambda x, y: y + x.relu_().sum()), "modifies its input"),
        (ModuleBlocks(ConvBlock, out=8, typo=1), "TypeError"),
        (ConvBlock, "not a block type"),
        ("missing.py", "There is no file"),
        (TESTS_DIRECTORY / "helpers.py", "defines no block type"),
        ([make_block_type(None), make_block_type(None)], "Two different blocks"),
    ],
)
def test_invalid_block_is_rejected_before_search(blocks, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sr_moo.search(out=tmp_path / "run", blocks=blocks, train="never read")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("choices", [{"out": 0}, {"out": []}, {"out": 8, "a": [1, 1]}, {"out": 8, "name": "S"}])
def test_invalid_choices_are_rejected(choices):
    with pytest.raises(InputError):
        ModuleBlocks(ConvBlock, **choices)


def test_unresolvable_annotations_are_accepted():
    def build_module(inputs: Channels, out: Channels):  # noqa: F821
        return nn.Conv2d(inputs, out, 1)

    assert ModuleBlocks(build_module, out=8).kinds()[0].module(4).weight.shape == (8, 4, 1, 1)


def test_names_derive_from_choices_and_survive_pickle():
    blocks = ModuleBlocks(lambda width, **_: nn.ReLU(), name="Any", act=[nn.ReLU], size=[(1, 3)], rate=0.5, out=8)
    architecture = Architecture.parse("any_relu_1x3_0.5_8", blocks)
    assert pickle.loads(pickle.dumps(architecture)).chain == "Any_ReLU_1x3_0.5_8"
    with pytest.raises(InputError, match=r"Did you mean 'Any_ReLU_1x3_0\.5_8'"):
        Architecture.parse("Any_ReLU_1x3_0.5_9", blocks)


def test_model_and_study_files_never_execute_code(tmp_path, cli):
    (tmp_path / "Custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "study.toml").write_text('blocks = "Custom.py"')
    save_model(build_custom_network(make_block_type(lambda x, y: y)), tmp_path / "model")
    assert "never runs code" in cli("search", tmp_path / "study.toml", "--out", tmp_path / "run", status=2).stderr
    with pytest.raises(InputError, match="type 'Custom'"):
        sr_moo.load_model(tmp_path / "model")
    assert not (tmp_path / "ran").exists()
    (tmp_path / "Custom.py").write_text("import torch\ntorch.nonsense")
    assert "failed at line 2" in cli("cost", "RDN", "--blocks", tmp_path / "Custom.py", status=2).stderr


@pytest.mark.parametrize(
    ("combine", "grid"),
    [
        (lambda x, y: y.relu(), 1),
        (make_pooling(6), 6),
        (lambda x, y: y * y.mean((2, 3), keepdim=True), None),
        (make_thresholded_gate(99), None),
        (make_thresholded_gate(-99), None),
        (lambda x, y: y - y.mean(2, keepdim=True), None),
        (lambda x, y: functional.interpolate(functional.avg_pool2d(y, 2), x.shape[2:], mode="bilinear"), None),
    ],
)
def test_tiling_is_correct_for_any_pooling(combine, grid):
    network, image = build_custom_network(make_block_type(combine)), make_photo(0, 75, 101)
    tiled = TiledUpscaler(network, tile=20)
    assert tiled.grid == grid
    assert np.abs(tiled(image).astype(int) - TiledUpscaler(network)(image)).max() <= 1
    if grid is None:
        with pytest.raises(InputError, match="cannot work in tiles"):
            tiled(np.zeros((4001, 4000, 1), np.uint8))


class BatchNormBlock(nn.Module):
    """A block with batch normalization, a frozen and an unused parameter, and a deployed form."""

    def __init__(self, width, has_correct_fusion=True):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.norm = nn.BatchNorm2d(width)
        self.unused = nn.PReLU()
        self.frozen = nn.Parameter(torch.full((1, width, 1, 1), 0.1), requires_grad=False)
        self.has_correct_fusion = has_correct_fusion

    def forward(self, x):
        return self.norm(self.conv(x)) * self.frozen

    def deployed(self):
        fused = nn.utils.fuse_conv_bn_eval(self.conv, self.norm)
        fused.weight.mul_(0.1)
        fused.bias.mul_(0.1 * self.has_correct_fusion)
        return fused.requires_grad_(False)


def test_batch_norm_is_trained_and_reparameterized(quick_settings, tmp_path):
    blocks = ModuleBlocks(BatchNormBlock, out=8)
    settings = quick_settings | {"steps": 80, "verbose": False}
    result = sr_moo.train("BatchNormBlock_8 width=8", blocks=blocks, out=tmp_path / "model", **settings)
    network = sr_moo.load_model(result.path, blocks)
    assert sr_moo.TorchEvaluator(**quick_settings).crops.compute_psnr(network) == pytest.approx(result.psnr, abs=1e-3)
    assert result.psnr > result.bicubic_psnr + 0.5
    assert isinstance(network.blocks[0][1], nn.Conv2d)
    assert blocks.kinds()[0].cost(8, 2) == Cost(576, 584, 576 * 360 * 640)
    with pytest.raises(InputError, match=r"differs from that of its deployed\(\) form"):
        ModuleBlocks(BatchNormBlock, has_correct_fusion=False, out=8).kinds()[0].cost(8, 2)
