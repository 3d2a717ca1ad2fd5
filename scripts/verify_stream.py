"""Checks the command line against Python's safetensors and crc32c, and NVIDIA's memory figure.

Needs numpy, safetensors and crc32c, and nvidia-ml-py for --driver-memory.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import crc32c
import numpy as np
import safetensors
from safetensors.numpy import save_file

MIB = 1 << 20


def write_checkpoint(path: Path, mebibytes: int) -> None:
    """Writes random tensors of mixed sizes and dtypes, the first of 300 MiB if there is room."""
    random = np.random.default_rng(0)
    sizes = [300 * MIB, 3 * 1024, 32 * MIB, 8 * MIB, 1001, 86 * MIB, 3 * MIB // 2]
    tensors: dict[str, np.ndarray[Any, Any]] = {}
    left = max(mebibytes * MIB, 4)
    while left > 0:
        index = len(tensors)
        size = min(sizes[0] if index == 0 else sizes[1 + index % 6], left)
        dtype = np.uint8 if size % 4 else (np.float16, np.float32)[index % 2]
        tensors[f"tensor.{index}"] = np.frombuffer(random.bytes(size), dtype)
        left -= size
    save_file(tensors, path)


def run(command: list[str], watch_driver: bool) -> tuple[dict[str, Any], int]:
    """Returns the command's JSON, and the most memory that the card had in use meanwhile."""
    peak = 0
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen([*command, "--json"], stdout=output)
        if watch_driver:
            import pynvml

            pynvml.nvmlInit()
            card = pynvml.nvmlDeviceGetHandleByIndex(0)
            while process.poll() is None:
                peak = max(peak, pynvml.nvmlDeviceGetMemoryInfo(card).used)
                time.sleep(0.002)
        if process.wait() != 0:
            sys.exit(f"{' '.join(command)} ended with status {process.returncode}")
        output.seek(0)
        return json.load(output), peak


def check(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"  ok: {claim}", flush=True)


def verify(arguments: argparse.Namespace, file: Path, tiny: Path) -> None:
    members = safetensors.deserialize(file.read_bytes())
    expected = {name: f"{crc32c.crc32c(member['data']):08x}" for name, member in members}
    del members
    for device in arguments.device:
        print(f"{file.name} on {device}")
        program = [arguments.binary, "--device", device]
        listed, _ = run([*program, "inspect", str(file), "--budget", arguments.budget[0]], False)
        actual = {tensor["name"]: tensor["crc32c"] for tensor in listed["tensors"]}
        check(actual == expected, f"{len(expected)} checksums are Python's")

        context = 0
        if arguments.driver_memory:
            idle, used = run(
                [*program, "stream", str(tiny), "--budget=32MiB", "--passes=9999"], True
            )
            context = used - idle["peak_device_bytes"]
        for budget in arguments.budget:
            command = [*program, "stream", str(file), "--budget", budget, "--passes", "3"]
            report, used = run(command, arguments.driver_memory)
            peak, last = report["peak_device_bytes"], report["passes"][-1]
            check(
                report["verified"] and peak <= report["budget_bytes"],
                f"verified under {budget}, with a peak of {peak / MIB:.1f} MiB",
            )
            if report["budget_bytes"] >= 1.25 * report["bytes"]:
                moved = [p["bytes_to_device"] + p["bytes_to_host"] for p in report["passes"]]
                check(not any(moved), "with room for everything, no pass moves tensor bytes")
            print(
                f"      load {report['bytes'] / report['load']['seconds'] / 1e9:.1f} GB/s, "
                f"last pass {report['bytes'] / last['seconds'] / 1e9:.1f} GB/s, "
                f"{last['bytes_to_device'] / MIB:.0f} MiB to the device"
            )
            if arguments.driver_memory:
                print(
                    f"      the driver's peak, less the context: {(used - context) / MIB:.1f} MiB"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the tensorferry program")
    parser.add_argument("--file", type=Path, help="a checkpoint; by default one is written")
    parser.add_argument("--mebibytes", type=int, default=4096, help="the size of the written one")
    parser.add_argument("--device", nargs="+", default=["auto"])
    parser.add_argument("--budget", nargs="+", default=["96MiB", "8GiB"])
    parser.add_argument("--driver-memory", action="store_true", help="needs an otherwise idle card")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tiny, written = Path(folder, "tiny.safetensors"), Path(folder, "written.safetensors")
        write_checkpoint(tiny, 0)
        if arguments.file is None:
            write_checkpoint(written, arguments.mebibytes)
        verify(arguments, arguments.file or written, tiny)


if __name__ == "__main__":
    main()
