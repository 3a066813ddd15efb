import subprocess
import sys

PROGRAM = """
import sys
import torch
import sr_moo
from sr_moo.networks.devices import use_deterministic_inference
from torch.backends import cuda, cudnn, mkldnn

model, images, out = sys.argv[1:]

def get_precisions():
    return [backend.fp32_precision for backend in (cudnn.conv, cuda.matmul, mkldnn.conv, mkldnn.matmul)]

def compute_results():
    before = get_precisions()
    with use_deterministic_inference():
        assert get_precisions() == ["ieee"] * 4
    sr_moo.upscale(model, images + "/4.png", out + "/large.png", overwrite=True)
    scores = sr_moo.evaluate(model, [images]).datasets[0].psnr
    assert get_precisions() == before
    return scores, open(out + "/large.png", "rb").read()

expected = compute_results()
for name in ("tf32", "bf16", "ieee"):
    torch.backends.fp32_precision = name
    assert compute_results() == expected
assert get_precisions() == ["ieee"] * 4, "the backends no longer follow the global setting"
sr_moo.export(model, out + "/model.onnx")
cudnn.conv.fp32_precision, mkldnn.conv.fp32_precision = "tf32", "bf16"
assert compute_results() == expected
torch.backends.fp32_precision, cudnn.allow_tf32 = "none", False
assert compute_results() == expected
sr_moo.Latency("onnx", "cpu", threads=1).measure("S_1_4_4 width=4", 4)
"""


def test_global_float32_precision_changes_no_result_and_is_restored(model, images, tmp_path):
    """Run in a subprocess, since torch cannot reset its precision settings to their defaults."""
    subprocess.run([sys.executable, "-c", PROGRAM, model, images["val"], tmp_path], check=True)
