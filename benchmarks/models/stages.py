"""The trainings that lead to the pretrained models. A model is the last stage that begins with its name and scale.

The capitalized words are directories. TRAIN and VAL are the default; benchmarks.models.inputs writes CROPS and PHOTOS.
"""

DCTLSA = "dctlsa-x2.pth"
_ON_CROPS = "--train-lr CROPS --batch 4 --patch 32"
_ON_PHOTOS = "--train PHOTOS --val VAL --batch 4 --patch 32"
# stage -> its initial stage, its teacher (a stage or DCTLSA's file), and its own arguments
STAGES = {
    "micro-x2-a": (None, None, "'micro symmetry=8' --steps 10000"),
    "micro-x2": ("micro-x2-a", None, "--steps 24000 --seed 1"),
    "mini-x2": ("micro-x2", None, "'mini symmetry=8' --steps 6000 --seed 2"),
    "nano-x2-a": (None, None, "'nano symmetry=8' --steps 20000"),
    "nano-x2": ("nano-x2-a", "mini-x2", "nano --steps 22000 --seed 1"),
    "swift-x2": (None, "micro-x2", "swift --steps 110000 --batch 16 --patch 16"),
    "brisk-x2-a": (None, None, "'brisk symmetry=8' --steps 12000"),
    "brisk-x2-b": ("brisk-x2-a", "micro-x2", "--steps 9000 --seed 1"),
    "brisk-x2-c": ("brisk-x2-b", "mini-x2", "--steps 45000 --seed 2"),
    "brisk-x2": ("brisk-x2-c", "mini-x2", "brisk --steps 30000 --seed 3"),
    "micro-x4": ("micro-x2", None, "--scale 4 --steps 2500"),
    "mini-x4": ("mini-x2", None, "--scale 4 --steps 1200"),
    "swift-x4": ("swift-x2", "micro-x4", "--scale 4 --steps 12000 --batch 16 --patch 16"),
    "brisk-x4": ("brisk-x2", "micro-x4", "--scale 4 --steps 2500"),
    # The stages above ran without the range penalty, and the next five with its distance at 1.25 instead of 2.
    "nano-x2-r": ("nano-x2", "mini-x2", "--steps 1600 --batch 4 --learning-rate 0.002"),
    "micro-x2-r": ("micro-x2", "mini-x2", "--steps 1600 --batch 4 --learning-rate 0.002"),
    "mini-x2-r": ("mini-x2", "mini-x2", "--steps 1600 --batch 4 --learning-rate 0.002"),
    "photo-x2": ("micro-x2-r", None, "--degrade jpeg=30..100 --steps 3000"),
    "pico-x2": ("nano-x2-r", "mini-x2", "pico --steps 7000 --learning-rate 0.016"),
    "nano-x2-s": ("nano-x2", "mini-x2", "--steps 1200 --batch 4 --learning-rate 0.002"),
    "mini-x3": ("mini-x2-r", None, "--scale 3 --steps 1200 --batch 4 --learning-rate 0.008"),
    "micro-x3": ("micro-x2-r", "mini-x3", "--scale 3 --steps 1200 --batch 4 --learning-rate 0.008"),
    "nano-x3": ("nano-x2-s", "mini-x3", "--scale 3 --steps 2000 --batch 4 --learning-rate 0.012"),
    "swift-x3": ("swift-x2", "mini-x3", "--scale 3 --steps 6000 --batch 16 --patch 16"),
    "brisk-x3": ("brisk-x2", "mini-x3", "--scale 3 --steps 1500 --learning-rate 0.012"),
    "pico-x3": ("pico-x2", "mini-x3", "--scale 3 --steps 2000 --learning-rate 0.016"),
    "pico-x4": ("pico-x2", "mini-x4", "--scale 4 --steps 2500"),
    "micro-x2-t": ("micro-x2-r", DCTLSA, f"micro {_ON_CROPS} --steps 15000 --learning-rate 0.006 --seed 4"),
    "mini-x2-t": ("mini-x2-r", DCTLSA, f"mini {_ON_CROPS} --steps 19000 --learning-rate 0.006 --seed 5"),
    "nano-x2-t": ("nano-x2-s", DCTLSA, f"{_ON_CROPS} --steps 18000 --learning-rate 0.005"),
    "small-x2-t": ("nano-x2-t", DCTLSA, f"small {_ON_CROPS} --steps 14000 --learning-rate 0.006"),
    "pico-x2-t": ("pico-x2", DCTLSA, f"{_ON_CROPS} --steps 14000 --learning-rate 0.006"),
    "photo-x2-t": ("photo-x2", None, f"photo {_ON_PHOTOS} --steps 6000 --learning-rate 0.012"),
    "brisk-x2-t": ("brisk-x2", DCTLSA, "--train-lr CROPS --steps 9000 --learning-rate 0.003"),
    "mini-x4-t": ("mini-x2-t", None, f"--scale 4 {_ON_PHOTOS} --steps 1500 --learning-rate 0.008"),
    "mini-x3-t": ("mini-x2-t", None, f"--scale 3 {_ON_PHOTOS} --steps 1300 --learning-rate 0.008"),
    "mini-x3-u": ("mini-x3-t", None, f"{_ON_PHOTOS} --steps 800 --learning-rate 0.002"),  # mini-x3-t can diverge
    "micro-x3-u": ("micro-x3", "mini-x3-t", f"micro {_ON_PHOTOS} --steps 1000 --learning-rate 0.004"),
    "micro-x4-t": ("micro-x2-t", "mini-x4-t", f"--scale 4 {_ON_PHOTOS} --steps 1500 --learning-rate 0.008"),
    "nano-x4-t": ("nano-x2-t", "mini-x4-t", f"--scale 4 {_ON_PHOTOS} --steps 2400 --learning-rate 0.01"),
    **{
        f"{name}-x{scale}-t": (
            f"{name}-x2-t",
            teacher and f"{teacher}-x{scale}-t",
            f"--scale {scale} {_ON_PHOTOS} {own}",
        )
        for name, teacher, own in [
            ("small", "mini", "--steps 1800 --learning-rate 0.01"),
            ("photo", None, "--steps 1400 --learning-rate 0.008"),
        ]
        for scale in (3, 4)
    },
}


def list_lineage(stage):
    return [*(list_lineage(STAGES[stage][0]) if STAGES[stage][0] else []), stage]


def is_derived_from(stage, text):
    """Return whether `text` is in the command of `stage`, or of any of its initial stages and teachers."""
    dependencies = [name for name in STAGES[stage][:2] if name in STAGES]
    return text in format_command(stage) or any(is_derived_from(name, text) for name in dependencies)


def format_command(stage):
    init, teacher, arguments = STAGES[stage]
    words = [arguments]
    for role, name in (("init", init), ("teacher", teacher)):
        if name:
            words.append(f"--{role} {name}.safetensors" if name in STAGES else f"--{role} {name}")
    if "--train" not in arguments:
        words.append("--train TRAIN --val VAL")
    return f"sr-moo train {' '.join(words)} --threads 1 --out {stage}.safetensors"


def get_final_stage(name, scale):
    return [stage for stage in STAGES if stage.startswith(f"{name}-x{scale}")][-1]
