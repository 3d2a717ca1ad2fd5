import gc
import json
import re
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from support import DEVICE, same

import tensorferry as tf

REPOSITORY = Path(__file__).parents[3]


@pytest.fixture
def device():
    return tf.Device(DEVICE, budget="8MiB")


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u4", "i8", "f2", "f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("shape", [(), (0, 3), (3,), (5, 7)])
def test_an_array_comes_back(device, dtype, shape):
    array = np.array(np.random.default_rng(0).integers(0, 9, shape), dtype)
    tensor = device.upload(array.T)
    assert (tensor.shape, tensor.nbytes, tensor.device) == (shape[::-1], array.nbytes, device)
    np.testing.assert_array_equal(np.asarray(tensor), array.T, strict=True)


def test_an_upload_is_a_copy_and_outlasts_swapping(device):
    array = np.zeros(1 << 19, "f4")
    tensors = []
    for number in range(12):
        array[:] = number
        tensors.append(device.upload(array))
    assert not tensors[0].is_on_device() and device.stats()["evictions"] > 0
    assert [set(tensor.numpy()) for tensor in tensors] == [{number} for number in range(12)]


def test_dlpack_shares_both_ways_and_lets_go(device):
    source = torch.arange(64, dtype=torch.bfloat16, device=DEVICE)
    tensor = device.from_dlpack(source)
    assert tensor.dtype == "BF16" and torch.from_dlpack(tensor).data_ptr() == source.data_ptr()
    own = tensor.copy()
    shared = torch.from_dlpack(own)
    assert device.stats()["leased"] > 0
    torch.from_dlpack(own, copy=True).zero_()
    torch.from_dlpack(own.__dlpack__()).zero_()
    same(shared, source)
    own.__dlpack__(max_version=(1, 0))
    del shared
    assert device.stats()["leased"] == 0


def test_an_import_is_released_without_a_further_call():
    array = np.ones(4, "f4")
    alive = weakref.ref(array)
    tensor = tf.Device("cpu").from_dlpack(array)
    del array
    gc.collect()
    assert alive() is not None
    del tensor
    deadline = time.monotonic() + 30
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert alive() is None


def test_a_checkpoint_is_saved_loaded_attached_and_cut(device, tmp_path):
    array = np.arange(24, dtype="f4").reshape(4, 6)
    tf.save({"a": device.upload(array)}, tmp_path / "a.safetensors", {"step": "3"})
    file = tf.Checkpoint(tmp_path)
    assert (list(file), len(file), file.metadata, file.nbytes) == (["a"], 1, {"step": "3"}, 96)
    for tensors in (file.load(device), file.attach(device)):
        assert tensors["a"].tobytes() == array.tobytes()
    part = file["a"].slice(1, 1, 6, 2).permute([1, 0]).cast("F16").load(device)
    np.testing.assert_array_equal(part.numpy(), array[:, 1::2].T.astype("f2"), strict=True)
    with pytest.raises(KeyError, match="no tensor"):
        file["b"]
    for step in (0, -1):
        with pytest.raises(ValueError, match=f"at least 1, not {step}"):
            file["a"].slice(1, 1, 6, step)


def test_a_trace_names_a_tensor(device, tmp_path):
    device.start_trace()
    tensor = device.upload(np.ones(1000))
    tensor.set_name("ones")
    tensor.evict()
    device.finish_trace(tmp_path / "trace.json")
    assert "ones" in str(json.loads((tmp_path / "trace.json").read_text())["traceEvents"])


def test_errors_have_their_class_and_their_cause(device, tmp_path):
    (tmp_path / "empty.safetensors").touch()
    for kind, cause, call in [
        (tf.InvalidInputError, "not a size", lambda: tf.Device(DEVICE, budget="much")),
        (ValueError, "not a size", lambda: device.set_budget(-1)),
        (tf.NeverFitsError, "8 MiB", lambda: device.zeros([1 << 24], "U8")),
        (tf.OutOfBoundsError, "rows", lambda: device.zeros([4], "U8").view_rows(2, 9)),
        (FileNotFoundError, "absent", lambda: tf.Checkpoint(tmp_path / "absent")),
        (tf.FormatError, "empty", lambda: tf.Checkpoint(tmp_path / "empty.safetensors")),
        (TypeError, "got list", lambda: device.upload([1, 2])),
        (TypeError, "no BF16", lambda: device.zeros([2], "BF16").numpy()),
    ]:
        with pytest.raises(kind, match=cause):
            call()


def test_the_statistics_and_the_error_kinds_are_all_of_rusts(device):
    fields = re.findall(r"pub (\w+):", (REPOSITORY / "core/src/memory/stats.rs").read_text())
    assert list(device.stats()) == fields
    kinds = (REPOSITORY / "core/src/error.rs").read_text().split("enum ErrorKind")[1].split("}")[0]
    classes = {f"{kind}Error" for kind in re.findall(r"^    (\w+),", kinds, re.MULTILINE)}
    assert classes == set(tf.errors.__all__) - {"Error", "NotFoundError"}
