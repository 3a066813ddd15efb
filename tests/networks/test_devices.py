import pytest
import torch

from sr_moo import InputError
from sr_moo.networks import devices


@pytest.fixture
def mock_gpus(monkeypatch):
    def install_mocks(*capabilities, arch_list=("sm_75", "sm_80", "sm_90", "sm_120")):
        def get_capability(index):
            result = capabilities[getattr(index, "index", index)]
            if isinstance(result, Exception):
                raise result
            return result

        devices._warn_once.cache_clear()
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", get_capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(arch_list))

    return install_mocks


def test_auto_skips_unsupported_gpus_and_warns_once(mock_gpus, caplog):
    mock_gpus((6, 1), (8, 9), (7, 0), (12, 0))
    assert devices.resolve_devices("auto") == devices.resolve_devices("cuda") == ["cuda:1", "cuda:3"]
    assert len(caplog.records) == 1
    assert "capability 6.1" in caplog.text
    assert "capability 7.0" in caplog.text
    with pytest.raises(InputError, match=r"cuda:0 cannot be used.*6\.1"):
        devices.resolve_devices("cuda:0")


def test_auto_falls_back_to_cpu_when_driver_is_too_old(mock_gpus, caplog):
    mock_gpus(RuntimeError("The NVIDIA driver on your system is too old"))
    assert devices.resolve_devices("auto") == ["cpu"]
    assert "driver on your system is too old" in caplog.text


@pytest.mark.parametrize(
    ("arch_list", "is_usable"), [(["sm_90"], False), (["sm_90", "compute_90"], True), (["gfx942"], True)]
)
def test_newer_gpu_requires_ptx(mock_gpus, arch_list, is_usable):
    mock_gpus((10, 0), arch_list=arch_list)
    assert devices.resolve_devices("auto") == ["cuda:0" if is_usable else "cpu"]


def test_half_dtype_depends_on_compute_capability(mock_gpus):
    mock_gpus((6, 1), (7, 5), (8, 6))
    dtypes = [devices.get_native_half_dtype(torch.device("cuda", index)) for index in range(3)]
    assert dtypes == [None, torch.float16, torch.bfloat16]


def test_mps_is_rejected_with_hint():
    with pytest.raises(InputError, match="On a Mac, use auto or cpu"):
        devices.resolve_devices("MPS")
