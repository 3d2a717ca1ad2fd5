"""Files that PyTorch, gguf-py, llama.cpp and transformers write or read, against those libraries."""

import argparse
import collections
import io
import os
import shutil
import subprocess
import warnings
import zipfile

import gguf
import numpy as np
import pytest
import torch
from support import DEVICE, mlp, same
from transformers import AutoModelForCausalLM, LlamaConfig

import tensorferry as tf
from tensorferry.torch import load_file, offload, safe_open, save_file
from tensorferry.torch._convert import DTYPES

FORMS = [
    {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    for protocol in (1, 2, 4, 5)
    for is_zip in (True, False)
]
Pair = collections.namedtuple("Pair", "first second")


def raw(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy().tobytes()


def bits(tensors):
    return {
        name: (it.dtype, it.shape, raw(it.cpu().clone().reshape(-1)))
        for name, it in tensors.items()
    }


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_dtype_and_view_reads_as_torch_load_shows_it(tmp_path, form):
    tensors = {}
    for name, dtype in DTYPES.items():
        noise = torch.randint(0, 2 if name == "BOOL" else 256, (4, 6, 160), dtype=torch.uint8)
        whole = noise.view(dtype)
        views = {
            "whole": whole,
            "offset": whole[1:3],
            "turned": whole.permute(2, 0, 1),
            "stepped": whole[::2, 1:, 3::2],
            "expanded": whole[0, :, :1].expand(3, 6, 5),
            "windows": whole.reshape(-1).unfold(0, 8, 3),
            "empty": whole[:, 6:],
        }
        tensors |= {f"{name}.{kind}": view for kind, view in views.items()}
    tensors["scalar"] = torch.tensor(2.5)
    tensors["channels_last"] = torch.randn(64, 64, 7, 7).to(memory_format=torch.channels_last)
    torch.save(tensors, tmp_path / "all.pt", **form)
    width = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
    expected = {
        name: it.view(width[it.itemsize]).contiguous().view(it.dtype)
        for name, it in tensors.items()
    }
    assert bits(load_file(tmp_path / "all.pt", DEVICE)) == bits(expected)


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("form", FORMS[2:], ids=str)
def test_a_training_checkpoint_gives_its_tensors_and_runs_nothing(tmp_path, form):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    model.append(model[0])
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    marked = torch.ones(2)
    marked.note = "a tensor with an attribute"
    unreadable = {
        "args": argparse.Namespace(lr=0.1),
        "runs": Runs(tmp_path / "ran"),
        "numpy": np.zeros(3),
        "sparse": torch.eye(2).to_sparse(),
        "meta": torch.empty(2, device="meta"),
        "conjugate": torch.ones(2, dtype=torch.complex64).conj(),
    }
    saved = {"epoch": 3, "model": model, "pair": Pair(marked, None), **unreadable}
    torch.save(saved | optimizer.state_dict(), tmp_path / "last.ckpt", **form)

    with pytest.warns(UserWarning, match="is skipped"):
        loaded = load_file(tmp_path / "last.ckpt")
    expected = model.state_dict(prefix="model.") | {"pair.0": marked}
    for index, state in optimizer.state_dict()["state"].items():
        expected |= {f"state.{index}.{name}": it for name, it in state.items()}
    assert bits(loaded) == bits(expected)
    assert loaded["model.0.weight"] is loaded["model.2.weight"]
    checkpoint = tf.Checkpoint(tmp_path / "last.ckpt")
    assert set(checkpoint.skipped) == {"model", "pair", *unreadable}
    metadata = checkpoint.typed_metadata
    assert (metadata["epoch"], metadata["param_groups.0.betas"]) == (3, [0.9, 0.999])
    assert not (tmp_path / "ran").exists()


def test_modules_that_refer_to_one_another_are_not_walked_without_end(tmp_path):
    model = torch.nn.Sequential(torch.nn.LSTM(2, 2), *(torch.nn.Linear(1, 1) for _ in range(20)))
    for module in model:
        module.siblings = list(model)
    torch.save(model, tmp_path / "model.pt")
    with pytest.warns(UserWarning, match="Sequential"):
        loaded = bits(load_file(tmp_path / "model.pt"))
    expected = bits(model.state_dict())
    assert expected.items() <= loaded.items() and len(loaded) < 2 * len(expected)


def test_an_archive_that_another_program_has_packed_again_reads_the_same(tmp_path, monkeypatch):
    tensors = mlp(2).state_dict()
    torch.save(tensors, saved := io.BytesIO())
    # Every size and offset then takes the form of ZIP64.
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "a.pt", "w", method) as new:
            for name in reversed(old.namelist()):
                new.writestr(name, old.read(name))
        assert bits(load_file(tmp_path / "a.pt")) == bits(tensors)


def write_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def assert_reads_as_gguf_py(paths):
    readers = [gguf.GGUFReader(path) for path in paths]
    theirs = [tensor for reader in readers for tensor in reader.tensors]
    fields = readers[0].fields.items()
    metadata = {key: it.contents() for key, it in fields if not key.startswith("GGUF.")}
    for path in paths:
        checkpoint = tf.Checkpoint(path)
        assert checkpoint.keys() == [tensor.name for tensor in theirs]
        assert checkpoint.typed_metadata == metadata
    loaded = load_file(paths[-1], DEVICE)
    for tensor in theirs:
        entry = checkpoint[tensor.name]
        assert (entry.encoding or entry.dtype) == tensor.tensor_type.name
        assert list(entry.logical_shape) == tensor.shape.tolist()[::-1]
        # NumPy has no BF16, so gguf-py gives its bytes.
        ours = loaded[tensor.name].cpu()
        ours = ours.view(torch.uint8) if entry.dtype == "BF16" else ours
        assert (ours.shape, ours.numpy().tobytes()) == (tensor.data.shape, tensor.data.tobytes())
    return checkpoint


def test_every_type_of_gguf_py_reads_as_it_does(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "all.gguf", "test")
    writer.add_custom_alignment(256)
    writer.add_array("test.tokens", ["a", "é"])
    writer.add_float32("test.epsilon", 1e-5)
    for kind, (_, block_bytes) in gguf.GGML_QUANT_SIZES.items():
        noise = np.random.default_rng(kind).integers(0, 256, (2, 3, 2 * block_bytes), np.uint8)
        writer.add_tensor(kind.name, noise, raw_dtype=kind)
    write_gguf(writer)
    assert_reads_as_gguf_py([tmp_path / "all.gguf"])
    with safe_open(tmp_path / "all.gguf") as file:
        same(file.get_slice("Q4_K")[1, 1:], file.get_tensor("Q4_K")[1, 1:])


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is not installed")
def test_a_model_that_llama_cpp_has_quantised_and_split(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "f32.gguf", "llama")
    writer.add_block_count(1)
    writer.add_context_length(64)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    shapes = {f"blk.0.attn_{it}": (256, 256) for it in ("q", "k", "v", "output")}
    shapes |= {"token_embd": (99, 256), "blk.0.ffn_down": (256, 512), "output_norm": (256,)}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", torch.randn(shape).numpy())
    write_gguf(writer)
    for command in [
        "llama-quantize f32.gguf q.gguf Q4_K_M",
        "llama-gguf-split --split-max-tensors 3 q.gguf part",
    ]:
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    assert_reads_as_gguf_py([tmp_path / "q.gguf"])
    split = assert_reads_as_gguf_py(sorted(tmp_path.glob("part-*")))
    assert {split[name].encoding for name in split} == {"Q4_K", "Q6_K", None}


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 99}
    config = LlamaConfig(num_hidden_layers=3, num_attention_heads=4, **sizes)
    return AutoModelForCausalLM.from_config(config).eval()


def test_transformers_loads_our_shards_over_any_earlier_save(tmp_path):
    llama().save_pretrained(tmp_path)
    for size, files in [("100KB", 6), (250_000, 2), ("5GB", 1)]:
        tensors = llama().to(DEVICE).state_dict()
        save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"}, max_shard_size=size)
        assert len(list(tmp_path.glob("*.safetensors"))) == files
        assert bits(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()) == bits(tensors)
        with warnings.catch_warnings(action="error"):
            assert bits(load_file(tmp_path)) == bits(tensors)


def test_a_folder_opens_as_transformers_opens_it(tmp_path):
    torch.save(llama().state_dict(), tmp_path / "pytorch_model.bin")
    llama().save_pretrained(tmp_path, max_shard_size="100KB")
    save_file(llama().state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    for opened in ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"]:
        with pytest.warns(UserWarning, match=f'"{opened}" is opened'):
            ours = load_file(tmp_path)
        assert bits(ours) == bits(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict())
        (tmp_path / opened).unlink()


def test_a_model_is_offloaded_straight_from_a_pickle(tmp_path):
    plain = llama().to(DEVICE)
    torch.save(plain.state_dict(), tmp_path / "pytorch_model.bin")
    with torch.device("meta"):
        model = llama()
    offload(model, "4MiB", DEVICE, checkpoint=tmp_path)
    tokens = torch.randint(99, (1, 8), device=DEVICE)
    same(model(tokens).logits, plain(tokens).logits)
