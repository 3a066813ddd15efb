"""The credits that `sr-moo models` prints for training images and teachers."""

import sr_moo


def test_each_distinct_attribution_is_printed_once_with_its_models(cli, monkeypatch):
    template = {key: value for key, value in sr_moo.models()[0].items() if key != "teacher"}
    rows = [
        template | {"name": "a", "scale": 2, "training_images": "Images A", "teacher": "Teacher T (its terms)"},
        template | {"name": "a", "scale": 3, "training_images": "Images A"},
        template | {"name": "b", "scale": 2, "training_images": "Images B", "teacher": "Teacher T (its terms)"},
    ]
    monkeypatch.setattr(sr_moo, "models", lambda: rows)
    assert cli("models").stdout.strip().split("\n\n")[len(rows) :] == [
        "Training images of a:\n  Images A",
        "Training images of b:\n  Images B",
        "Teacher of a x2, b:\n  Teacher T (its terms)",
    ]
