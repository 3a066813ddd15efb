"""Commands that describe or train one network."""

from dataclasses import asdict
from typing import Any

import click

import sr_moo
from sr_moo.cli import options
from sr_moo.settings.declarations import TrainingSettings
from sr_moo.utils.errors import InputError
from sr_moo.utils.units import format_model_size


@click.command()
@click.argument("arch", nargs=-1, required=True)
@options.scale
@click.option("--output-size", metavar="WxH", help="The output that Multi-Adds are for. Default: 1280x720.")
@options.blocks
@options.as_json
def cost(
    arch: tuple[str, ...], scale: int | None, output_size: str | None, blocks: tuple[str, ...], as_json: bool
) -> None:
    """Show the parameters and Multi-Adds of ARCH, like "S_4_16_24 C_6_16_32_2", micro, RDN or SRes."""
    from tabulate import tabulate

    from sr_moo.space import parse_model
    from sr_moo.space.output_size import OutputSize

    size = OutputSize.parse(output_size)
    architecture = parse_model(" ".join(arch), blocks)
    scale = 2 if scale is None else scale
    total = asdict(architecture.cost(scale)) | {"trainable": architecture.trainable(scale)}
    block_rows = _list_block_costs(architecture, scale) if isinstance(architecture, sr_moo.Architecture) else []
    for row in (total, *block_rows):
        row["multi_adds"] = size.convert_multi_adds(row["multi_adds"])
    frame = {key: total[key] - sum(row[key] for row in block_rows) for key in total}
    rows = [*block_rows, {"name": "frame", **frame}, {"name": "total", **total}]
    headers = ["block", "weights", "params", "Multi-Adds", "trainable"]
    table = tabulate([list(row.values()) for row in rows], headers, intfmt=",")
    size_text = format_model_size(total["params"], total["trainable"], total["multi_adds"])
    summary = f"{size_text} at x{scale}, {size.label}."
    data = {"architecture": architecture, "scale": scale, "output_size": str(size), **total, "blocks": block_rows}
    options.print_result(as_json, data, f"{architecture}\n\n{table}\n\n{summary}")


def _list_block_costs(architecture: sr_moo.Architecture, scale: int) -> list[dict[str, Any]]:
    costs, trainable_counts = architecture.compute_block_costs(scale), architecture.block_trainables(scale)
    return [
        {"name": block.name, **asdict(block_cost), "trainable": trainable_count}
        for block, block_cost, trainable_count in zip(architecture.blocks, costs, trainable_counts, strict=True)
    ]


@click.command()
@options.as_json
def models(as_json: bool) -> None:
    """List the pretrained models. Any command takes their names."""
    rows = sr_moo.models()
    sections = [
        *map(_format_pretrained_model, rows),
        *_format_attributions(rows, "training_images", "Training images"),
        *_format_attributions(rows, "teacher", "Teacher"),
    ]
    options.print_result(as_json, {"models": rows}, "\n\n".join(sections))


def _format_attributions(rows: list[dict[str, Any]], key: str, heading: str) -> list[str]:
    """Return each distinct text that `rows` have under `key`, after `heading` and the models that it applies to."""
    sections = []
    for text in dict.fromkeys(row[key] for row in rows if row.get(key)):
        other_names = {row["name"] for row in rows if row.get(key) != text}
        labels = [
            f"{row['name']} x{row['scale']}" if row["name"] in other_names else row["name"]
            for row in rows
            if row.get(key) == text
        ]
        sections.append(f"{heading} of {', '.join(dict.fromkeys(labels))}:\n  {text}")
    return sections


def _format_pretrained_model(row: dict[str, Any]) -> str:
    scores = [f"{dataset} {score['psnr']:.2f} dB / {score['ssim']:.4f}" for dataset, score in row["scores"].items()]
    fields = {
        "Architecture": row["architecture"],
        "Cost": f"{format_model_size(row['params'], row['trainable'], row['multi_adds'])} for a 720p output",
        "Latency": f"{row['latency'] * 1000:.0f} ms in {row['latency_meter']}",
        "PSNR / SSIM": ", ".join(scores),
        "Commands": f"\n{'':16}".join(row["commands"]),
    }
    return "\n".join([f"{row['name']} x{row['scale']}", *(f"  {name:14}{text}" for name, text in fields.items())])


@click.command()
@click.argument("arch", nargs=-1)
@click.option("--out", required=True, metavar="MODEL", help="The model file. The same command resumes it.")
@click.option(
    "--from",
    "run",
    metavar="RUN",
    help="Pick the network from this run, with its images, its scale and any inherited weights.",
)
@options.selection_options
@click.option("--init", metavar="MODEL", help="Fine-tune this model's weights, at any scale.")
@click.option("--teacher", metavar="MODEL", help="Distill this model. With --train-lr, it needs no HR images.")
@click.option(
    "--value-range", metavar="LOW..HIGH", help="The pixel range of a teacher that is another tool's ONNX file."
)
@click.option("--budget", metavar="TIME", help="Size the training to this time, like 10m, in place of --steps.")
@options.add_settings_options(TrainingSettings)
@options.overwrite
@options.blocks
@options.as_json
def train(arch: tuple[str, ...], run: str | None, as_json: bool, **settings: Any) -> None:
    """Train ARCH, SRes, HRes or a network of a run, in full."""
    from sr_moo.evaluation.objectives import format_scores

    settings = options.filter_provided(settings)
    selection = options.pop_selection_options(settings)
    if run is not None and arch:
        raise InputError(f"Give an architecture or --from, not both. Got '{' '.join(arch)}' and --from {run}.")
    if run is None and selection:
        option_name = next(iter(selection)).replace("_", "-")
        raise InputError(f"--{option_name} picks from a run. Add --from RUN.")
    architecture = " ".join(arch) or None
    if run is not None:
        search_result = sr_moo.load_run(run)
        row = search_result.pick(**selection)
        architecture = row["architecture"]
        initial_model = search_result.find_initial_model(int(row["id"]))
        settings = {"init": initial_model} | search_result.retraining_settings(**settings)
        if initial_model is not None and settings["init"] == initial_model and settings.get("degrade") is None:
            settings["degrade"] = "none"  # the run had none, even if the parent was trained for one
    result = sr_moo.train(architecture, **settings)
    scores = format_scores(result.psnr, result.ssim)
    targets = "against the teacher's outputs" if result.validated_against == "teacher" else "on the validation crops"
    text = f"Wrote {result.path}: {scores} {targets}, where bicubic has {result.bicubic_psnr:.3f} dB."
    options.print_result(as_json, asdict(result), text)
