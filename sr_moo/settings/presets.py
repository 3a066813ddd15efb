"""The presets: a search space and a search size each, from a quick demo to the paper's experiment."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "demo": {"space": "light", "population": 8, "generations": 3, "steps": 150, "val_crops": 16},
    "laptop": {"space": "general", "population": 12, "generations": 12, "steps": 200, "val_crops": 40},
    "gpu": {
        "space": "general",
        "population": 16,
        "generations": 40,
        "steps": 2000,
        "val_crops": 200,
        "batch": 16,
    },
    # 60 epochs of 300 steps. The paper does not give an epoch's length; this matches its day on eight GPUs.
    "paper": {
        "space": "paper",
        "population": 16,
        "generations": 40,
        "steps": 18_000,
        "val_crops": 400,
        "recipe": "paper",
    },
}

# These replace a preset's values in a space around trained models, whose weights leave candidates few steps to train.
INHERITANCE_PRESETS: dict[str, dict[str, Any]] = {
    "demo": {"population": 12, "generations": 6, "steps": 10, "baselines": 8},
    "laptop": {"population": 16, "generations": 10, "steps": 60, "baselines": 8},
    "gpu": {"population": 32, "generations": 30, "steps": 500, "baselines": 8},
}
