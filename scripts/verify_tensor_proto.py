"""Has the tensor_proto example read TensorFlow's messages, and TensorFlow read the example's.

Needs tensorflow, ml_dtypes and crc32c.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import crc32c
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.python.framework import dtypes

NAMES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex64 complex128 float8_e5m2 float8_e4m3fn float8_e4m3fnuz float8_e5m2fnuz float4_e2m1fn"""

Array = np.ndarray[Any, Any]


def messages(dtype: tf.DType) -> Iterator[tuple[bytes, Array]]:
    """Each way in which TensorFlow writes a tensor, with the array that it stands for."""
    random = np.random.default_rng(0)
    kind = np.dtype(dtype.as_numpy_dtype)
    limit = {"bool": 2, "float4_e2m1fn": 16}.get(dtype.name, 256)
    for shape in [(3, 5), (2, 0)]:
        size = int(np.prod(shape)) * kind.itemsize
        array = random.integers(limit, size=size, dtype=np.uint8).view(kind).reshape(shape)
        yield tf.make_tensor_proto(array).SerializeToString(), array
        if not dtype.name.startswith(("float8", "float4")):
            yield tf.io.serialize_tensor(tf.constant(array)).numpy(), array
    one = np.array([-3 + 2j if kind.kind == "c" else -3]).astype(kind)
    for typed in [(), (5,)]:
        yield tf.make_tensor_proto(one, shape=typed).SerializeToString(), np.resize(one, typed)


def packed(array: Array) -> bytes:
    """The bytes as the device holds them, with two 4-bit floats in each."""
    if array.dtype.name != "float4_e2m1fn":
        return array.tobytes()
    nibbles = np.frombuffer(array.tobytes() + bytes(array.size % 2), np.uint8)
    return (nibbles[::2] | nibbles[1::2] << 4).tobytes()


def parsed_by_the_runtime(message: bytes, dtype: tf.DType) -> Array:
    """Through a constant in a graph, since the parsing operation lacks the narrow floats."""
    graph = tf.compat.v1.GraphDef()
    node = graph.node.add(name="value", op="Const")
    node.attr["dtype"].type = dtype.as_datatype_enum
    node.attr["value"].tensor.ParseFromString(message)
    load = tf.function(lambda: tf.import_graph_def(graph, return_elements=["value:0"])[0])
    return np.asarray(load().numpy())


def agrees(path: Path, dtype: tf.DType, expected: Array, line: str) -> bool:
    ours, dead = Path(f"{path}.out").read_bytes(), Path(f"{path}.dead").read_bytes()
    parsed = [tf.make_ndarray(TensorProto.FromString(ours)), parsed_by_the_runtime(ours, dtype)]
    empty = parsed_by_the_runtime(dead, dtype)
    return (
        line.startswith(f"{crc32c.crc32c(packed(expected)):08x}")
        and all(np.asarray(array).tobytes() == expected.tobytes() for array in parsed)
        and all(np.shape(array) == expected.shape for array in [*parsed, empty])
        and len(dead) < 16
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the tensor_proto example")
    binary = parser.parse_args().binary
    failed = False
    for name in NAMES.split():
        dtype = dtypes.as_dtype(name)
        with tempfile.TemporaryDirectory() as folder:
            cases = {Path(folder, str(n)): case for n, case in enumerate(messages(dtype))}
            for path, (message, _) in cases.items():
                path.write_bytes(message)
            lines = subprocess.check_output([binary, *cases], text=True).splitlines()
            verdicts = [
                agrees(path, dtype, array, line)
                for (path, (_, array)), line in zip(cases.items(), lines, strict=True)
            ]
        print(f"TensorFlow {tf.__version__}, {name}: {'ok' if all(verdicts) else verdicts}")
        failed |= not all(verdicts)
    sys.exit(failed)


if __name__ == "__main__":
    main()
