"""The text summary of a search: its comparison with the baselines, its best model, and the next command to run."""

import shlex
from typing import Any

from sr_moo.evaluation.objectives import format_scores
from sr_moo.evaluation.records import LONG, SEARCH
from sr_moo.reports.tables import format_network_rows
from sr_moo.runs.baseline_comparison import BaselineComparison
from sr_moo.runs.result import BEST_MODEL_FILENAME, SearchResult


def describe_baseline_comparison(result: SearchResult) -> str | None:
    """Describe the margin between a searched network and its baseline. Return None if `result` has no comparison."""
    comparison = result.versus
    if comparison is None:
        return None
    text = _describe_margin(result, comparison)
    if comparison.network in result.front["id"].tolist() or comparison.network == (result.best or {}).get("id"):
        return text
    return f"{text} Network {comparison.network} ({_format_blocks(result, comparison.network)}) is not on the front."


def _format_blocks(result: SearchResult, network_id: int) -> str:
    (row,) = format_network_rows(result, result.history[result.history["id"] == network_id])
    return row["blocks"]


def _describe_margin(result: SearchResult, comparison: BaselineComparison) -> str:
    objective, network = result.objective, f"Network {comparison.network}"
    baseline = f"the best hand-designed network ({comparison.baseline}: {_format_blocks(result, comparison.baseline)})"
    if comparison.baseline in result.parents:
        parent, steps = result.parents[comparison.baseline], result.settings["steps"] + (result.final_steps or 0)
        adjective = "fine-tuned" if steps else "inherited"
        duration = "training for the same time" if result.metadata.long_comparison else f"the same {steps:,} steps"
        baseline = f"the best {adjective} baseline ({comparison.baseline}, from {parent}) after {duration}"
    if not result.within_limits:
        multi_adds = result.history.set_index("id")["multi_adds"]
        baseline += f", with {multi_adds[comparison.network] / multi_adds[comparison.baseline]:.0%} of its Multi-Adds"
    margin = objective.format_value(abs(comparison.lead))
    if comparison.noise is None:
        direction = "ahead of" if comparison.lead > 0 else "behind"
        return f"{network} is {margin} {direction} {baseline}. That is one seed, so it may be noise."
    noise = f"Between two seeds, the gap differs by {objective.format_value(comparison.noise)}."
    if comparison.lead > comparison.noise:
        return f"{network} beats {baseline} by {margin}. {noise}"
    direction = "ahead, which may be noise" if comparison.lead > 0 else "behind"
    return f"The search did not beat {baseline}. {network} is {margin} {direction}. {noise}"


def _describe_long_training(best: dict[str, Any]) -> str | None:
    """Describe the long training in `best` if it diverged, or if its weights were not selected."""
    training = best.get("long_training")
    if training is None:
        return None
    subject = f"The long training of {training['steps']:,} steps"
    if best["stage"] == LONG:
        return training["diverged"] and f"{subject} diverged, so these are its best weights from before that."
    outcomes = ["diverged"] if training["diverged"] else []
    if "psnr" in training:
        outcomes.append(f"scored {format_scores(training['psnr'], training.get('ssim'))}")
    if LONG in best["out_of_range"]:
        outcomes.append("gave outputs outside the pixel range")
    return f"{subject} {' and '.join(outcomes)}, so it lost to the weights of an earlier training."


def describe_best_model(result: SearchResult) -> str | None:
    """Describe best.safetensors and its scores. Return None if `result` has no such model."""
    best = result.best
    if best is None:
        return None
    is_continued = result.continues_training and best.get("stage") != SEARCH
    steps_text = f"{best['steps']:,} {'more steps' if is_continued else 'steps'}"
    sentences = [
        f"{result.folder / BEST_MODEL_FILENAME} is network {best['id']} after {steps_text}.",
        f"On whole validation images it scores {format_scores(best['psnr'], best.get('ssim'))}, "
        f"and bicubic {format_scores(best['bicubic_psnr'], best.get('bicubic_ssim'))}.",
        _describe_long_training(best),
    ]
    if best["id"] not in result.front["id"].tolist():
        blocks = _format_blocks(result, best["id"])
        sentences.append(f"It is {blocks}, and is not on the front, whose scores are from before the long training.")
    if out_of_range_stages := best.get("out_of_range"):
        if best["stage"] in out_of_range_stages:
            sentences.append("Its outputs leave the pixel range on saturated graphics. Train it for longer.")
        elif best["stage"] == LONG:
            sentences.append("Weights from an earlier training were excluded, as their outputs leave the pixel range.")
    metric = "ssim" if "ssim" in best else "psnr"
    if best[metric] <= best[f"bicubic_{metric}"]:
        sentences.append("It is no better than bicubic. Search again with more images or a larger budget.")
    return " ".join(filter(None, sentences))


def describe_derivation(result: SearchResult) -> str | None:
    """Name the models that the front of `result` derives from. Return None if there are none."""
    if not result.derived_from:
        return None
    return f"These models derive from {', '.join(result.derived_from)}, whose terms of use carry over."


def format_summary_lines(result: SearchResult) -> list[str]:
    """Return the lines that `sr-moo search` prints after the table of the front."""
    sentences = describe_derivation(result), describe_best_model(result), describe_baseline_comparison(result)
    lines = list(filter(None, sentences))
    directory = shlex.quote(str(result.folder))
    if result.best or (result.finished and result.derived_from):
        lines.append(f"Next: sr-moo upscale {directory} PHOTO --out large.png")
    elif result.finished and not result.front.empty:
        lines.append(f"Next, train the best network in full: sr-moo train --from {directory} --out model.safetensors")
    return lines
