"""Has safetensors, NumPy and TensorFlow read what `convert` writes, and the other way round.

Needs safetensors, numpy, ml_dtypes, huggingface_hub, crc32c and tensorflow.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import crc32c
import numpy as np
import safetensors
import tensorflow as tf
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.numpy import save_file
from tensorflow.core.framework.tensor_pb2 import TensorProto

Array = np.ndarray[Any, Any]
Arrays = dict[str, Array]

# Importing TensorFlow has given NumPy the types of ml_dtypes.
IN_NUMPY = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "complex64": "C64",
    "complex128": "C128",
}
DTYPES = IN_NUMPY | {"bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
SHAPES = [(), (0,), (7,), (2, 1, 0), (3, 5, 2), (1100, 1031)]
NAMES = ["a/b", "../up", r"back\slash", "é 日本", "x.npy", "tab\t", ""]


def arrays(dtype: str) -> Arrays:
    """Random bits, so with NaNs of every kind."""
    random, kind = np.random.default_rng(0), np.dtype(dtype)
    made = {}
    for number, shape in enumerate(SHAPES):
        size = int(np.prod(shape)) * kind.itemsize
        bits = random.integers(2 if dtype == "bool" else 256, size=size, dtype=np.uint8)
        made[f"t{number}"] = bits.view(kind).reshape(shape)
    return made


def described(tensors: Arrays) -> dict[str, tuple[str, list[int], bytes]]:
    return {
        name: (DTYPES[array.dtype.name], list(array.shape), array.tobytes())
        for name, array in tensors.items()
    }


def read_safetensors(path: Path) -> dict[str, tuple[str, list[int], bytes]]:
    tensors = safetensors.deserialize(path.read_bytes())
    return {name: (it["dtype"], it["shape"], bytes(it["data"])) for name, it in tensors}


class Checks:
    """Each method yields one verdict for each file."""

    def __init__(self, binary: str, device: str, folder: Path) -> None:
        self.binary, self.device, self.folder = binary, device, folder

    def run(self, *arguments: str | Path) -> dict[str, Any]:
        command = [self.binary, "--json", "--device", self.device, *arguments]
        report: dict[str, Any] = json.loads(subprocess.check_output(command))
        return report

    def convert(self, source: Path, name: str, *flags: str) -> Path:
        self.run("convert", source, self.folder / name, *flags)
        return self.folder / name

    def has(self, path: Path, tensors: Arrays) -> bool:
        listed = self.run("inspect", path)["tensors"]
        return {it["name"]: (it["dtype"], it["shape"], it["crc32c"]) for it in listed} == {
            name: (dtype, shape, f"{crc32c.crc32c(data):08x}")
            for name, (dtype, shape, data) in described(tensors).items()
        }

    def theirs(self, tensors: Arrays) -> Path:
        if tensors["t0"].dtype.name == "complex128":
            return self.archive(tensors, zipfile.ZIP_STORED)
        save_file(tensors, self.folder / "theirs.safetensors")
        return self.folder / "theirs.safetensors"

    def archive(self, tensors: dict[str, Any], method: int) -> Path:
        save = np.savez if method == zipfile.ZIP_STORED else np.savez_compressed
        save(self.folder / "theirs.npz", **tensors)
        return self.folder / "theirs.npz"

    def we_read(self, dtype: str) -> Iterator[bool]:
        tensors = arrays(dtype)
        yield self.has(self.theirs(tensors), tensors)
        if dtype not in IN_NUMPY:
            return
        for order, version in [("C", (1, 0)), ("F", (2, 0)), ("F", (3, 0))]:
            stored = {name: it.copy("F" if order == "F" else "C") for name, it in tensors.items()}
            if version != (2, 0):
                stored = {
                    n: it.byteswap().view(it.dtype.newbyteorder()) for n, it in stored.items()
                }
            with (self.folder / "t5.npy").open("wb") as file:
                np.lib.format.write_array(file, stored["t5"], version)
            yield self.has(self.folder / "t5.npy", {"t5": tensors["t5"]})
            others = {"objects": np.array([{}]), "text": np.array("hi")}
            method = zipfile.ZIP_DEFLATED if version == (3, 0) else zipfile.ZIP_STORED
            yield self.has(self.archive(stored | others, method), tensors)

    def they_read(self, dtype: str) -> Iterator[bool]:
        tensors = arrays(dtype)
        source, expected = self.theirs(tensors), described(tensors)
        if dtype != "complex128":
            yield read_safetensors(self.convert(source, "ours.safetensors")) == expected
        for flags in [[], ["--compress"]] if dtype in IN_NUMPY else []:
            yield described(dict(np.load(self.convert(source, "ours.npz", *flags)))) == expected
        for name in tensors:
            message = self.convert(source, "ours.pb", "--tensor", name).read_bytes()
            read = [tf.make_ndarray(TensorProto.FromString(message))]
            if not dtype.startswith("float8"):
                read.append(np.asarray(tf.io.parse_tensor(message, tf.as_dtype(dtype)).numpy()))
            yield all(described({name: array})[name] == expected[name] for array in read)
            if dtype in IN_NUMPY:
                array = np.load(self.convert(source, "ours.npy", "--tensor", name))
                yield described({name: array})[name] == expected[name]

    def shards_names_and_metadata(self) -> Iterator[bool]:
        tensors = {name: np.full(100, number, np.int32) for number, name in enumerate(NAMES)}
        split = split_state_dict_into_shards_factory(
            tensors,
            get_storage_size=lambda array: array.nbytes,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=1000,
        )
        model, metadata = self.folder / "model", {"format": "pt", "é": "a\n"}
        model.mkdir()
        for shard, names in split.filename_to_tensors.items():
            save_file({name: tensors[name] for name in names}, model / shard, metadata)
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (model / "model.safetensors.index.json").write_text(json.dumps(index))
        yield split.is_sharded and self.has(model, tensors)
        merged = self.convert(model, "merged.safetensors")
        with safetensors.safe_open(merged, "numpy") as file:
            yield file.metadata() == metadata and read_safetensors(merged) == described(tensors)
        yield described(dict(np.load(self.convert(model, "names.npz")))) == described(tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the tensorferry binary")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    print(", ".join(f"{it.__name__} {it.__version__}" for it in (safetensors, np, tf)))
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(arguments.binary, arguments.device, Path(folder))
        groups = {
            **{f"we read {dtype}": checks.we_read(dtype) for dtype in DTYPES},
            **{f"they read {dtype}": checks.they_read(dtype) for dtype in DTYPES},
            "shards, names and metadata": checks.shards_names_and_metadata(),
        }
        verdicts: list[bool] = []
        for title, group in groups.items():
            found = list(group)
            print(f"{title}: {'ok' if all(found) else found}", flush=True)
            verdicts += found
    print(f"{sum(verdicts)} of {len(verdicts)} files agree")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
