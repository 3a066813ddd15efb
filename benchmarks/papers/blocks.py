"""The ESRN paper's Table 1 (block types at equal cost) and Figure 3 (the number of pooled blocks). It resumes.

The networks are the paper's at half their width. Each is trained from scratch, and scored on a test set.
"""

import argparse
import re
import tempfile
from itertools import product
from pathlib import Path

import pandas as pd

import sr_moo
from benchmarks import common
from sr_moo.space.named import NAMED_ARCHITECTURES

NAME = "esrn_blocks"
TRAINING_SETTINGS = {"batch": 4, "patch": 24, "val_crops": 8, "threads": 1, "verbose": False}
PUBLISHED_SET14_PSNR = {
    "RDN": 33.44,
    "GRDN": 33.55,
    "SRDN": 33.54,
    "CRDN-O-L": 33.46,
    "CRDN-O-C": 33.50,
    "CRDN-O-F": 33.52,
    "CRDN": 33.57,
}
POOLED_COUNTS = (0, 2, 5, 8, 10)
RECURSIONS = (1, 3)


def halve_width(text):
    """Return the architecture `text` with half of each of its channel counts, which are 32 and 64."""
    return re.sub(r"32|64", lambda match: str(int(match[0]) // 2), text)


def replace_with_pooled_blocks(pooled_count, recursion):
    """Return SRDN with `pooled_count` evenly spaced blocks replaced by C blocks of `recursion`."""
    words = NAMED_ARCHITECTURES["SRDN"].split()
    block_count = sum(word.startswith("S_") for word in words)
    for position in range(1, pooled_count + 1):
        words[position * block_count // pooled_count - 1] = f"C_6_32_32_{recursion}"
    return " ".join(words)


def list_networks(item):
    """Return the rows of `item`, each with its labels and its architecture."""
    if item == "table1":
        return [
            {"network": name, "paper": psnr, "architecture": halve_width(NAMED_ARCHITECTURES[name])}
            for name, psnr in PUBLISHED_SET14_PSNR.items()
        ]
    return [
        {
            "recursion": recursion,
            "pooled": count,
            "architecture": halve_width(replace_with_pooled_blocks(count, recursion)),
        }
        for recursion, count in product(RECURSIONS, POOLED_COUNTS)
    ]


def train_and_score(case, arguments):
    with tempfile.TemporaryDirectory() as directory:
        model = Path(directory, "model.safetensors")
        result = sr_moo.train(**case, train=arguments.train, val=arguments.val, out=model, **TRAINING_SETTINGS)
        scores = sr_moo.evaluate(model, arguments.test)
    return case | {
        "params": scores.cost.params,
        "multi_adds": scores.cost.multi_adds,
        "psnr": round(scores.datasets[0].psnr, 4),
        "seconds": round(result.seconds, 1),
        "hardware": common.describe_hardware(),
    }


def summarize_records(item, steps):
    """Return the rows of `item` with the mean and the range of their recorded scores after `steps` steps."""
    records = pd.DataFrame(row for row in common.read_records(NAME) if row["steps"] == steps)
    scores = records.groupby(["architecture", "params", "multi_adds"])["psnr"].agg(["mean", "min", "max", "count"])
    return pd.DataFrame(list_networks(item)).merge(scores.reset_index()).drop(columns="architecture")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("item", choices=["table1", "figure3"])
    common.add_image_arguments(parser)
    parser.add_argument("--test", required=True, help="directory of HR test images, Set14 in the paper")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    arguments = parser.parse_args()
    for seed, network in product(arguments.seeds, list_networks(arguments.item)):
        case = {"architecture": network["architecture"], "steps": arguments.steps, "seed": seed}
        if not any(case.items() <= row.items() for row in common.read_records(NAME)):
            common.append_record(NAME, train_and_score(case, arguments))
    print(summarize_records(arguments.item, arguments.steps).round(3).to_string(index=False))


if __name__ == "__main__":
    main()
