"""Measures the memory that `convert` takes for 2 GB, and how time grows with a file's tensors.

Needs numpy, torch, gguf, Linux, and 7 GB in the temporary folder. The status is 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch

MIB = 1 << 20
MOST_MEMORY = 512 * MIB
MOST_GROWTH = 12
# 2.0 GB of F32, just within what a TensorProto can have.
ROWS, COLUMNS = 31_250, 16_000

# A child's peak starts at its parent's, so a small process has to be the parent.
PEAK_OF = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"""


def write_safetensors(path: Path, shapes: list[list[int]]) -> None:
    header, end = {}, 0
    for number, shape in enumerate(shapes):
        start, end = end, end + 4 * int(np.prod(shape))
        header[f"t{number}"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    write(path, len(text).to_bytes(8, "little") + text, end)


def write_models(stem: Path, count: int) -> None:
    tensors = {f"t{number}": torch.zeros(16, 4) for number in range(count)}
    torch.save(tensors, stem.with_suffix(".pt"))
    torch.save(tensors, stem.with_suffix(".legacy.pt"), _use_new_zipfile_serialization=False)
    writer = gguf.GGUFWriter(stem.with_suffix(".gguf"), "bench")
    writer.add_token_list([f"token{number}" for number in range(15 * count)])
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(path: Path, header: bytes, size: int) -> None:
    noise = np.random.default_rng(0).standard_normal(MIB, np.float32).tobytes()
    with path.open("wb") as file:
        file.write(header)
        for start in range(0, size, len(noise)):
            file.write(noise[: size - start])


def memory(binary: str, folder: Path) -> Iterator[bool]:
    def convert(source: str, target: str, *flags: str) -> bool:
        command = [binary, "convert", str(folder / source), str(folder / target), *flags]
        start = time.perf_counter()
        peak = int(subprocess.check_output([sys.executable, "-S", "-c", PEAK_OF, *command]))
        seconds = time.perf_counter() - start
        (folder / source).unlink()
        print(f"{source} to {target}: {peak / MIB:.0f} MiB, {seconds:.1f} s", flush=True)
        return peak < MOST_MEMORY

    write_safetensors(folder / "many.safetensors", [[ROWS // 250, COLUMNS]] * 250)
    yield convert("many.safetensors", "many.npz")
    yield convert("many.npz", "many.safetensors")
    (folder / "many.safetensors").unlink()

    text = str({"descr": ">f4", "fortran_order": True, "shape": (ROWS, COLUMNS)}).encode()
    header = b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text
    write(folder / "fortran_big_endian.npy", header, 4 * ROWS * COLUMNS)
    yield convert("fortran_big_endian.npy", "one.pb")
    yield convert("one.pb", "one.safetensors")
    yield convert("one.safetensors", "deflated.npz", "--compress")
    yield convert("deflated.npz", "one.npy")
    (folder / "one.npy").unlink()


def growth(binary: str, folder: Path, device: str) -> Iterator[bool]:
    def seconds(command: str, count: int) -> float:
        words = [word.format(folder / str(count)) for word in command.split()]
        start = time.perf_counter()
        subprocess.run([binary, "--device", device, *words], check=True, capture_output=True)
        return time.perf_counter() - start

    for count in (10_000, 100_000):
        write_safetensors(folder / f"{count}.safetensors", [[16, 4]] * count)
        write_models(folder / str(count), count)
    for command in [
        "convert {}.safetensors {}.npz",
        "convert {}.npz {}.out.safetensors",
        "convert {}.pt {}.out.safetensors",
        "convert {}.legacy.pt {}.out.safetensors",
        "convert {}.gguf {}.out.safetensors",
        "inspect {}.safetensors",
        "inspect {}.npz",
        "stream {}.safetensors",
        "stream {}.npz",
    ]:
        runs = [(seconds(command, 10_000), seconds(command, 100_000)) for _ in range(5)]
        few, many = map(statistics.median, zip(*runs, strict=True))
        title = command.replace("{}", "")
        print(f"{title}: {few:.3f} s and {many:.3f} s, {many / few:.1f} x", flush=True)
        yield many / few <= MOST_GROWTH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the tensorferry binary")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        binary, folder = arguments.binary, Path(name)
        met = [*memory(binary, folder), *growth(binary, folder, arguments.device)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
