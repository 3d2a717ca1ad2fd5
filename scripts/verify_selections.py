"""Checks `tensorferry convert` with --dtype and --slice against NumPy and ml_dtypes.

The conformance suite ties every backend's casts to the host's, which this ties to NumPy's.
"""

import argparse
import json
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, Any]
TARGETS: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
}
DTYPES: dict[str, Any] = TARGETS | {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "I16": np.int16,
}
SLICES: dict[str, Any] = {
    ":,3:7": np.s_[:, 3:7],
    "1:,3:30:4": np.s_[1:, 3:30:4],
    "-2:": np.s_[-2:],
    "::-1, ..., 5:1:-2": np.s_[::-1, ..., 5:1:-2],
    "[..., -1]": np.s_[..., -1],
    "2, 31::-7, :-3": np.s_[2, 31::-7, :-3],
    "4:2": np.s_[4:2],
    ":0:-1,1,1": np.s_[:0:-1, 1, 1],
}


def write(path: Path, arrays: dict[str, Array]) -> None:
    """Each array's name is its dtype's."""
    header, start = {}, 0
    for name, array in arrays.items():
        offsets = [start, start := start + array.nbytes]
        header[name] = {"dtype": name, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    data = b"".join(array.tobytes() for array in arrays.values())
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def convert(program: str, source: Path, *flags: str) -> dict[str, Array]:
    target = source.with_name("out.safetensors")
    subprocess.run([program, "convert", source, target, *flags], check=True, capture_output=True)
    data = target.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    return {
        name: np.frombuffer(data[start:][slice(*it["data_offsets"])], DTYPES[it["dtype"]]).reshape(
            it["shape"]
        )
        for name, it in json.loads(data[8:start]).items()
    }


def compare(actual: Array, expected: Array, what: str) -> None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise SystemExit(
            f"{what}: {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
        )
    bits = f"u{actual.itemsize}"
    are_same = (actual.view(bits) == expected.view(bits)) | (np.isnan(actual) & np.isnan(expected))
    if not are_same.all():
        raise SystemExit(f"{what}: {actual[~are_same][:4]}, not {expected[~are_same][:4]}")


def samples(dtype: type[Any]) -> Array:
    """Every pattern, or else random ones and each tie of a 16-bit dtype with its two neighbours."""
    width = np.dtype(dtype).itemsize
    bits = np.dtype(f"u{width}")
    if width <= 2:
        return np.asarray(np.arange(1 << 8 * width).astype(bits).view(dtype))
    patterns = [np.frombuffer(np.random.default_rng(0).bytes(8 << 20), bits)]
    for narrow in (np.float16, ml_dtypes.bfloat16):
        values = samples(narrow).astype(np.float64)
        ties = ((values[1:] + values[:-1]) / 2).astype(dtype).view(bits)
        patterns += [ties - 1, ties, ties + 1]
    return np.asarray(np.concatenate(patterns).view(dtype))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    program = parser.parse_args().program
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
        arrays = {name: samples(dtype) for name, dtype in DTYPES.items()}
        write(source := Path(folder, "in.safetensors"), arrays)
        for target, dtype in TARGETS.items():
            for name, cast in convert(program, source, "--dtype", target).items():
                expected = arrays[name] if name == "I16" else arrays[name].astype(dtype)
                compare(cast, expected, f"{name} to {target}")

        cube = np.arange(5 * 31 * 9, dtype=np.int16).reshape(5, 31, 9)
        np.save(source := Path(folder, "cube.npy"), np.asfortranarray(cube))
        for text, index in SLICES.items():
            part = convert(program, source, "--tensor", "cube", "--slice", text)["cube"]
            compare(part, cube[index].copy(), text)
    count = sum(array.size for array in arrays.values())
    print(f"ml_dtypes {ml_dtypes.__version__}: {count} values and {len(SLICES)} slices are exact")


if __name__ == "__main__":
    main()
