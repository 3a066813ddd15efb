"""Compare ways of continuing the training of a gated network: its data, symmetry, loss and wide-context blocks.

Every variant inserts, at three depths of a trained gated network, a block that starts as an identity and costs as
much as one gated layer. The control inserts ordinary gated layers. Variants with the same seed and data are trained on
the same patches. All are scored on whole validation images.
"""

import argparse
import copy
import statistics
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

import sr_moo
from benchmarks import common
from sr_moo.blocks.minimal.fused import use_fused_gated_layers
from sr_moo.blocks.minimal.module import GatedLayer, PooledBlock
from sr_moo.data.dataset import load_images, load_inputs
from sr_moo.images import downscale, read_rgb
from sr_moo.images.metrics import compute_luma_mse, convert_mse_to_psnr
from sr_moo.layers.convolution import use_weight_seed
from sr_moo.training.distillation import Teacher
from sr_moo.training.loop import Trainer
from sr_moo.training.range_penalty import FULL_TRAINING_INTERVAL
from sr_moo.training.recipes import get_retraining_recipes

STRIP_LENGTH = 21  # with half the expansion ratio, this costs exactly as much as a gated layer of width 16


def build_gated_layer(config):
    layer = GatedLayer(config)
    nn.init.zeros_(layer.narrow.weight)
    return layer


def build_dilated_layer(config):
    layer = build_gated_layer(config)
    layer.spread.dilation = layer.spread.padding = 4, 4
    return layer


class StripConvolutions(nn.Sequential):
    kernel_size = STRIP_LENGTH

    def __init__(self, channels):
        shapes = (1, STRIP_LENGTH), (STRIP_LENGTH, 1)
        super().__init__(*(nn.Conv2d(channels, channels, shape, padding="same", groups=channels) for shape in shapes))
        with torch.no_grad():
            for conv in self:
                conv.bias.zero_()
                conv.weight.mul_(0.5).view(channels, -1)[:, STRIP_LENGTH // 2] += 1


def build_strip_layer(config):
    layer = build_gated_layer(replace(config, widening=config.widening // 2))
    layer.spread = StripConvolutions(layer.widen.out_channels)
    return layer


def build_pooled_block(config):
    block = PooledBlock(replace(config, layers=4), config.out)
    for layer in block:
        nn.init.zeros_(layer.narrow.weight)
    return block


VARIANTS = {
    "control": build_gated_layer,
    "dilation": build_dilated_layer,
    "strips": build_strip_layer,
    "pooled": build_pooled_block,
}


def build_variant(name, init, seed, symmetry):
    """Return the network of `init` with the blocks of the variant `name`. Only "none" can keep a `symmetry`."""
    trained = sr_moo.load_model(init)
    network = sr_moo.networks.build_network(replace(trained.architecture, symmetry=symmetry), trained.scale)
    network.load_state_dict(trained.state_dict())
    if name == "none":
        return network
    config, modules = network.architecture.blocks[0], []
    with use_weight_seed(seed):
        for start, stop in pairwise(quarter * config.layers // 4 for quarter in range(5)):
            segment = copy.deepcopy(network.blocks[0])
            del segment[stop:], segment[:start]
            modules += [segment, VARIANTS[name](config)]
    network.blocks[0] = nn.Sequential(*modules[:-1])
    return network.to(memory_format=torch.channels_last)


@use_fused_gated_layers()
@torch.no_grad()
def compute_psnr(network, directory, device):
    scale, errors = network.scale, []
    for path in sorted(directory.iterdir()):
        hr = read_rgb(path)
        lr = downscale(hr, scale)
        output = network(torch.tensor(lr, device=device).permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0)
        output = output.clamp(0, 1).mul(255).round().cpu().numpy()
        errors.append(compute_luma_mse(output, hr[: len(output), : output.shape[1]], scale, 255))
    return statistics.fmean(map(convert_mse_to_psnr, errors))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="+", choices=["none", *VARIANTS])
    parser.add_argument("--data", required=True, type=Path, help="the output of benchmarks.models.inputs")
    parser.add_argument("--teacher", help="without one, the photos are the HR targets")
    parser.add_argument("--init", default="nano")
    parser.add_argument("--symmetry", type=int, default=1)
    parser.add_argument("--steps", type=int, default=2500)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--patch", type=int, default=48)
    parser.add_argument("--learning-rate", type=float, default=0.012)
    parser.add_argument("--loss", default="local")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    data, device, steps = arguments.data, arguments.device, arguments.steps
    if arguments.teacher:
        images = load_inputs(data / "crops", data / "val/general", 2, arguments.patch)[0]
        images = Teacher(arguments.teacher, device, ()).replace_targets(images, verbose=False)
    else:
        images = load_images(data / "all", data / "val/general", 2, arguments.patch)[0]
    setting_names = "init", "symmetry", "steps", "batch", "patch", "learning_rate", "loss"
    settings = {name: getattr(arguments, name) for name in setting_names} | {"teacher": bool(arguments.teacher)}
    for seed in arguments.seeds:
        for name in arguments.variants:
            network = build_variant(name, arguments.init, seed, arguments.symmetry).to(device)
            recipe = get_retraining_recipes(network.architecture)["fast"].with_learning_rate(arguments.learning_rate)
            recipe = replace(recipe, batch=arguments.batch, patch=arguments.patch, loss=arguments.loss)
            start_time = time.process_time()
            trainer = Trainer(
                network, images, recipe, steps, seed, use_ema=True, penalty_interval=FULL_TRAINING_INTERVAL
            )
            trainer.run_until(steps)
            row = {"variant": name, "seed": seed, **settings, "seconds": time.process_time() - start_time}
            row |= {part.name: compute_psnr(trainer.ema_model, part, device) for part in (data / "val").iterdir()}
            common.append_record("ablation", row | {"hardware": common.describe_hardware(device)})
            print(row, flush=True)


if __name__ == "__main__":
    main()
