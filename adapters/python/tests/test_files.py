import json

import pytest
import safetensors.torch
import torch
from support import DEVICE, WIDTH, mlp, same, twins

import tensorferry as tf
from tensorferry.torch import _progress, load_file, safe_open, save_file
from tensorferry.torch._convert import DTYPES


def raw(tensors):
    return {
        name: (it.dtype, it.shape, it.reshape(-1).view(torch.uint8).tolist() if it.numel() else [])
        for name, it in tensors.items()
    }


def test_every_dtype_and_size_agrees_with_safetensors(tmp_path):
    tensors = {}
    for name, dtype in DTYPES.items():
        for shape in [(1,), (3,), (2, 0), (5, 7)] if name != "C128" else []:
            values = torch.randint(0, 2 if name == "BOOL" else 256, (35 * 8,), dtype=torch.uint8)
            count = torch.Size(shape).numel()
            tensors[f"{name}{shape}"] = values.view(dtype)[:count].reshape(shape).to(DEVICE)
    tensors["scalar"] = torch.tensor(2.5, dtype=torch.float16, device=DEVICE)
    save_file(tensors, tmp_path / "ours.tmp", {"format": "pt"})
    safetensors.torch.save_file(tensors, tmp_path / "theirs")
    assert raw(safetensors.torch.load_file(tmp_path / "ours.tmp")) == raw(tensors)
    loaded = load_file(tmp_path / "theirs", DEVICE)
    assert raw(loaded) == raw(tensors)
    for tensor in loaded.values():
        storage = tensor.untyped_storage()
        assert type(tensor) is torch.Tensor and tensor.device.type == DEVICE
        assert storage.resizable() and storage.nbytes() == tensor.nbytes
    with safe_open(tmp_path / "ours.tmp", "pt") as file:
        assert (file.keys(), file.metadata()) == (sorted(tensors), {"format": "pt"})
    with pytest.raises(tf.InvalidInputError, match="closed"):
        file.keys()


@pytest.mark.parametrize(
    "index",
    [
        *[(), 1, -1, slice(1, 99), slice(3, 1), slice(9, None), (..., 2), (None, 1, ..., None)],
        *[(slice(None), slice(1, None, 2)), (0, 1, 2), [2, 0], (1, [0, 0]), torch.tensor(1), True],
    ],
)
def test_a_slice_is_what_indexing_gives(tmp_path, index):
    tensor = torch.randn(4, 5, 7, dtype=torch.bfloat16)
    save_file({"a": tensor}, tmp_path / "a.safetensors")
    part = safe_open(tmp_path, "pt", DEVICE).get_slice("a")
    assert (part.get_shape(), part.get_dtype()) == ([4, 5, 7], "BF16")
    same(part[index], tensor[index].to(DEVICE))
    with pytest.raises(IndexError):
        part[4]


def test_an_index_and_its_folder_load_with_a_bar_once_that_takes_long(
    tmp_path, monkeypatch, capsys
):
    tensors = {name: torch.randn(WIDTH, WIDTH + 1, device=DEVICE) for name in "abc"}
    for name, tensor in tensors.items():
        save_file({name: tensor}, tmp_path / f"{name}.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {name: f"{name}.safetensors" for name in tensors}}))
    monkeypatch.setattr(_progress, "PATIENCE", 1e9)
    same(load_file(index, DEVICE), tensors)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(_progress, "PATIENCE", 0)
    same(load_file(tmp_path, DEVICE), tensors)
    assert "Loading: 100%" in capsys.readouterr().err


def test_an_offloaded_model_is_saved_from_where_it_lies(tmp_path):
    plain, model, handle = twins(mlp())
    before = handle.stats()["bytes_to_device"]
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert handle.stats()["bytes_to_device"] == before
    same(load_file(tmp_path, DEVICE), dict(plain.state_dict()))


def test_what_cannot_be_saved_is_refused_by_name(tmp_path):
    ones = torch.ones(4, 4)
    for kind, cause, tensors in [
        (ValueError, "'a' is not contiguous", {"a": ones.T}),
        (ValueError, "'a' is sparse", {"a": ones.to_sparse()}),
        (ValueError, "'a' is a list", {"a": [1]}),
        (RuntimeError, "'a' is on the meta", {"a": ones.to("meta")}),
        (RuntimeError, "'a' and 'b' share", {"a": ones, "b": ones[1]}),
    ]:
        with pytest.raises(kind, match=cause):
            save_file(tensors, tmp_path / "a")
    assert not list(tmp_path.iterdir())
    save_file({"a": ones[:2], "b": ones[2:]}, tmp_path / "a")
    same(load_file(tmp_path / "a")["b"], ones[2:])
