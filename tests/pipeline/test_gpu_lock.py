"""Which GPUs a job sees, and how jobs share them."""

import errno
import fcntl
import os
import threading

import pynvml
import pytest

from assay.errors import AssayError
from assay.gpus import VISIBLE, visible
from assay.measure.machine import graphics_cards
from assay.pipeline.gpu_lock import lock_gpus


@pytest.mark.parametrize(
    ("listed", "names"),
    [("2,0", "20"), ("GPU-1a", "1"), ("", ""), ("-1", ""), ("0,7,1", "0"), ("GPU-", "")],
)
def test_visible_gpus(nvml, monkeypatch, listed, names):
    monkeypatch.setenv(VISIBLE, listed)
    assert "".join(gpu.name[-1] for gpu in visible()) == names


def test_an_unreadable_gpu_hides_no_other(nvml, monkeypatch):
    def handle_of(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return index

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle_of)
    assert [gpu.name for gpu in visible()] == ["Card 0", "Card 2"]
    monkeypatch.setenv(VISIBLE, "2,1")
    assert [gpu.name for gpu in visible()] == ["Card 2"]
    with pytest.raises(AssayError, match="NVML cannot read GPU 1: Insufficient Permissions"):
        lock_gpus("cuda", 2)


def test_one_job_to_a_gpu(nvml, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with lock_gpus("cuda:1", 1):
        assert VISIBLE not in os.environ
        pair = lock_gpus("cuda", 2)
        assert os.environ.pop(VISIBLE) == "GPU-0abc,GPU-2abc"
        waiting = threading.Thread(target=lambda: lock_gpus("cuda", 1).close())
        waiting.start()
        waiting.join(0.5)
        assert waiting.is_alive()
        pair.close()
        waiting.join()
        assert os.environ.pop(VISIBLE) in ("GPU-0abc", "GPU-2abc")
    with pytest.raises(AssayError, match="needs 4 NVIDIA GPUs, and this machine shows 3"):
        lock_gpus("cuda:3", 1)


def test_gpus_are_not_shared_out_without_locks(nvml, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(AssayError, match="this file system has no locks"):
        lock_gpus("cuda", 1)
    monkeypatch.setenv(VISIBLE, "1")
    with lock_gpus("cuda", 1):
        assert os.environ[VISIBLE] == "GPU-1abc"


def test_other_makers_cards_are_told_apart(tmp_path):
    for number, card in enumerate(["1002:740F", "1002:740F", "8086:56A0"]):
        (folder := tmp_path / f"renderD{128 + number}" / "device").mkdir(parents=True)
        (folder / "uevent").write_text(f"DRIVER=x\nPCI_ID={card}\n")
    assert graphics_cards(tmp_path) == ["PCI 1002:740F", "PCI 8086:56A0"]
