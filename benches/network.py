"""Times loads from a web server with 50 ms of latency, and from MinIO, both on loopback.

    python benches/network.py --minio PATH [--device cuda] [--size-mib 2048]

It needs Linux, the Python package, and curl 7.75 or later. Each figure is the median of its runs.
"""

import argparse
import contextlib
import http.server
import multiprocessing
import os
import re
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tensorferry

MIB = 1 << 20
LATENCY = 0.05
OBJECT = "models/a.safetensors"
USER, SECRET = "bench", "a-secret-of-the-benchmark"


def serve(listener: socket.socket, folder: Path) -> None:
    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self) -> None:
            name = self.path[1:]
            size = (folder / name).stat().st_size
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            last = min(last, size - 1)
            with open(folder / name, "rb") as file:
                time.sleep(LATENCY)
                self.send_response_only(206)
                self.send_header("ETag", '"1"')
                self.send_header("Content-Length", str(last + 1 - start))
                self.send_header("Content-Range", f"bytes {start}-{last}/{size}")
                self.end_headers()
                self.connection.sendfile(file, start, last + 1 - start)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.socket = listener
    server.serve_forever()


@contextlib.contextmanager
def minio(program: str, folder: Path, own_cores: int) -> Iterator[str]:
    """With no cores of its own, the server shares all with its clients."""
    (folder / "data/models").mkdir(parents=True, exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    url = f"http://{address}"
    # Without keys, the client would ask the cloud's metadata service.
    os.environ.update(AWS_ACCESS_KEY_ID=USER, AWS_SECRET_ACCESS_KEY=SECRET)
    os.environ.update(AWS_ENDPOINT_URL=url, AWS_ENDPOINT_URL_S3=url)
    os.environ.update(MINIO_ROOT_USER=USER, MINIO_ROOT_PASSWORD=SECRET)
    os.environ.update(MINIO_UPDATE="off", MINIO_BROWSER="off")
    command = [program, "server", "--quiet", "--address", address, str(folder / "data")]
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:own_cores] or cores)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            os.sched_setaffinity(0, cores[own_cores:])
            time.sleep(3)
            yield url
        finally:
            server.kill()
            os.sched_setaffinity(0, cores)


def curl(url: str, size: int, request: int, at_once: int, *options: str) -> None:
    """Fetches ranges into nothing, with a process and a connection for each of `at_once`."""
    starts = range(0, size, request)
    processes = []
    for own in (starts[first::at_once] for first in range(min(at_once, len(starts)))):
        command = ["curl"]
        for start in own:
            command += ["-sf", "-o", os.devnull, "-r", f"{start}-{start + request - 1}"]
            command += [*options, url, "--next"]
        processes.append(subprocess.Popen(command[:-1]))
    if any(process.wait() for process in processes):
        raise RuntimeError("curl has failed")


def rate(size: int, runs: int, work: Callable[..., object], *arguments: object) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work(*arguments)
        times.append(time.perf_counter() - start)
    return size / statistics.median(times) / 1e9


def load(url: str, device: tensorferry.Device, checksum: int) -> None:
    if tensorferry.Checkpoint(url).load(device)["w1"].checksum() != checksum:
        raise RuntimeError(f"{url} has loaded wrong")


def load_in_order(url: str, device: tensorferry.Device, checksum: int) -> None:
    """As `tensorferry.torch.load_file` reads."""
    checkpoint = tensorferry.Checkpoint(url)
    entries = device._read_ahead([checkpoint[name] for name in checkpoint])
    if {entry.name: entry.load(device) for entry in entries}["w1"].checksum() != checksum:
        raise RuntimeError(f"{url} has loaded wrong")


def compare(peers: dict[str, float], url: str, size: int, *arguments: object) -> None:
    for peer, theirs in peers.items():
        print(f"  {peer}: {theirs:.3f} GB/s")
    for work in (load, load_in_order):
        ours = rate(size, 5, work, url, *arguments)
        ratios = " and ".join(f"{ours / theirs:.2f}" for theirs in peers.values())
        print(f"  {work.__name__}: {ours:.2f} GB/s, ratio {ratios}")


def from_minio(endpoint: str, size: int, device: tensorferry.Device, checksum: int) -> None:
    signing = ["--aws-sigv4", "aws:amz:us-east-1:s3", "-u", f"{USER}:{SECRET}"]
    signing += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    url = f"{endpoint}/{OBJECT}"
    best, at_once = max(
        (rate(size, 3, curl, url, size, -(-size // count), count, *signing), count)
        for count in (2, 4, 8, 16, 32)
    )
    compare({f"{at_once} of curl": best}, f"s3://{OBJECT}", size, device, checksum)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minio", required=True, help="the server's program")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size-mib", type=int, default=2048)
    arguments = parser.parse_args()
    count = arguments.size_mib // 32
    size = count * 32 * MIB
    listener = socket.create_server(("127.0.0.1", 0), backlog=256)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fork = multiprocessing.get_context("fork")
        fork.Process(target=serve, args=(listener, folder), daemon=True).start()
        device = tensorferry.Device(arguments.device)
        noise = np.random.default_rng(0).integers(256, size=32 * MIB, dtype=np.uint8)
        tensors = {f"w{number}": device.upload(noise + number % 256) for number in range(count)}
        checksum = tensors["w1"].checksum()
        tensorferry.save(tensors, folder / "a.safetensors")
        with minio(arguments.minio, folder, 0):
            saving = rate(size, 1, tensorferry.save, tensors, f"s3://{OBJECT}")
            print(f"MinIO, saving: {saving:.2f} GB/s")
        del tensors

        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.safetensors"
        print("A web server with 50 ms of latency:")
        alone = {
            f"curl, {mib} MiB at a time": rate(size, 1, curl, url, size, mib * MIB, 1)
            for mib in (8, 16)
        }
        compare(alone, url, size, device, checksum)
        del device
        cores = len(os.sched_getaffinity(0))
        for own_cores in sorted({0, cores // 4, cores // 2}):
            print(f"MinIO, with {own_cores} of {cores} cores to itself:")
            with minio(arguments.minio, folder, own_cores) as endpoint:
                # A device's threads keep the cores that they started on.
                from_minio(endpoint, size, tensorferry.Device(arguments.device), checksum)


if __name__ == "__main__":
    main()
