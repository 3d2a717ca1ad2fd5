"""Measures the work of `tensorferry bench` in PyTorch, JAX, safetensors and Accelerate.

Needs an NVIDIA GPU, numpy and those four. A peer that is missing or wrong fails only its own rows.
"""

import argparse
import functools
import gc
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MIB = 1 << 20
PACKAGES = ["torch", "jax", "safetensors", "accelerate", "numpy"]
Words = np.ndarray[Any, Any]
# An array of either library, or a list of them.
Array = Any


def verify(actual: Words, expected: Words, key: int = 0) -> None:
    """Compares with `expected ^ key`, in threads, or it would take longer than the rows."""
    left, right, step = actual.reshape(-1), expected.reshape(-1), MIB // 4

    def same(start: int) -> bool:
        return np.array_equal(left[start : start + step], right[start : start + step] ^ key)

    with ThreadPoolExecutor(8) as pool:
        if left.size != right.size or not all(pool.map(same, range(0, left.size, step))):
            raise RuntimeError("the bytes are wrong")


class Peer:
    """What the libraries share. A row returns a figure for each timed round."""

    device_name: str
    up: Callable[[Words], Array]
    fetch: Callable[[list[Array]], Words]
    wait: Callable[[Array], object]
    # Keeps what a round leaves in a pool from passing as the next round's result.
    spoil: Callable[[list[Array]], object]

    def __init__(self, size: int, folder: Path, deadline: float) -> None:
        self.size, self.folder, self.deadline = size, folder, deadline
        self.words: Words = np.random.PCG64(0).random_raw(size // 8).view(np.int32)
        self.pages = self.words.reshape(-1, 1024)

    def timed(self, work: Callable[..., Array], *inputs: Array) -> tuple[Array, float]:
        self.wait(inputs)
        start = time.perf_counter()
        self.wait(made := work(*inputs))
        return made, time.perf_counter() - start

    def sample(self, once: Callable[[int], float], most: int = 7) -> list[float]:
        """Calls `once` with each round's number. Slow rows get 3 rounds, and 1 if time is short."""
        once(1)
        start, taken = time.monotonic(), list[float]()
        while len(taken) < most:
            taken.append(once(2 + len(taken)))
            now = time.monotonic()
            if now - start > 1 and (len(taken) >= 3 or self.deadline - now < 15):
                break
        return taken

    def arriving(self, expected: Words, upload: Callable[[], list[Array]]) -> list[float]:
        def once(_: int) -> float:
            arrays, seconds = self.timed(upload)
            verify(self.fetch(arrays), expected)
            self.spoil(arrays)
            return expected.nbytes / seconds / 1e9

        return self.sample(once)

    def leaving(self, parts: Words, download: Callable[[Array], Array]) -> list[float]:
        resident = [self.up(part) for part in parts]

        def once(key: int) -> float:
            # These are new arrays, so JAX has no cached host value for them.
            hosts, seconds = self.timed(download, [array ^ key for array in resident])
            verify(np.stack(hosts) if len(hosts) > 1 else np.asarray(hosts[0]), parts, key)
            return parts.nbytes / seconds / 1e9

        return self.sample(once)

    def trips(self, trip: Callable[[Words], Words]) -> list[float]:
        words = list(self.words[:500].reshape(-1, 1))

        def once(_: int) -> float:
            start = time.perf_counter()
            back = [trip(word) for word in words]
            seconds = time.perf_counter() - start
            verify(np.stack(back), np.stack(words))
            return seconds / len(words) * 1e6

        return self.sample(once)


class Torch(Peer):
    def __init__(self, device: str, size: int, folder: Path, deadline: float) -> None:
        import torch

        self.torch, self.is_cuda = torch, device == "cuda"
        self.device = torch.device("cuda:0" if self.is_cuda else "cpu")
        self.device_name = torch.cuda.get_device_name(0) if self.is_cuda else "cpu"
        super().__init__(size, folder, deadline)
        self.host = torch.from_numpy(self.words)
        self.up = lambda words: self.send(torch.from_numpy(words))
        self.fetch = lambda tensors: self.pooled(torch.cat(tensors)).numpy()
        self.wait = lambda _: self.is_cuda and torch.cuda.synchronize()
        self.spoil = lambda tensors: [tensor.zero_() for tensor in tensors]

    def send(self, tensor: Array) -> Array:
        return tensor.to(self.device, non_blocking=True, copy=True)

    def pooled(self, tensor: Array) -> Array:
        host = self.torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self.is_cuda)
        return host.copy_(tensor)

    def link(self) -> list[float]:
        pinned, target = self.host.pin_memory(), self.send(self.host).zero_()
        return self.arriving(self.words, lambda: [target.copy_(pinned, non_blocking=True)])

    def upload(self) -> list[float]:
        return self.arriving(self.words, lambda: [self.send(self.host)])

    def upload_pinning(self) -> list[float]:
        return self.arriving(self.words, lambda: [self.send(self.host.pin_memory())])

    def download(self) -> list[float]:
        target = self.torch.zeros_like(self.host)
        return self.leaving(self.words[None], lambda tensors: [target.copy_(tensors[0])])

    def download_new(self) -> list[float]:
        return self.leaving(self.words[None], lambda tensors: [tensors[0].cpu()])

    def download_pinned(self) -> list[float]:
        return self.leaving(self.words[None], lambda tensors: [self.pooled(tensors[0])])

    def load_file(self) -> list[float]:
        from safetensors.numpy import save_file
        from safetensors.torch import load_file

        save_file({"t": self.words}, path := self.folder / "peers.safetensors")
        # Otherwise the write-back would run beside the rounds.
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return self.arriving(self.words, lambda: [load_file(path, str(self.device))["t"]])

    def upload_small(self) -> list[float]:
        hosts = [self.torch.from_numpy(page) for page in self.pages[:10_000]]
        return self.arriving(self.pages[:10_000], lambda: [self.send(host) for host in hosts])

    def download_small(self) -> list[float]:
        # Unlike `.cpu()`, this takes pooled pinned memory and does not wait for each copy.
        return self.leaving(
            self.pages[:1000], lambda tensors: [t.to("cpu", non_blocking=True) for t in tensors]
        )

    def round_trip(self) -> list[float]:
        return self.trips(lambda word: self.up(word).cpu().numpy())

    def alloc_free(self) -> list[float]:
        empty, uint8, device, times = self.torch.empty, self.torch.uint8, self.device, 20_000

        def work() -> Array:
            for _ in range(times - 1):
                empty(MIB, dtype=uint8, device=device)
            return empty(MIB, dtype=uint8, device=device)

        def once(key: int) -> float:
            tensor, seconds = self.timed(work)
            verify(self.fetch([tensor.fill_(key)]), np.full(MIB, key, np.uint8))
            return seconds / times * 1e9

        return self.sample(once)

    def launch(self) -> list[float]:
        parts, add, times = self.pages[:3, :64], self.torch.add, 1000
        x, y, sums = map(self.up, parts)

        def once(_: int) -> float:
            sums.zero_()
            seconds = self.timed(lambda: [add(x, y, out=sums) for _ in range(times)])[1]
            verify(self.fetch([sums]), parts[0] + parts[1])
            return seconds / times * 1e6

        return self.sample(once)

    def swap_blocks(self) -> list[float]:
        model = self.words.reshape(-1, 4096).copy()
        cache, count, random = self.up(model), len(model) // 16, np.random.default_rng(0)

        def once(_: int) -> float:
            old, new = random.permutation(len(model))[: 2 * count].reshape(2, count)
            host, out = self.timed(lambda: self.pooled(cache.index_select(0, self.up(old))))
            back = self.timed(lambda: cache.index_copy_(0, self.up(new), self.send(host)))[1]
            model[new] = model[old]
            verify(self.fetch([cache]), model)
            return float(model[old].nbytes / max(out, back) / 1e9)

        return self.sample(once)

    def upload_columns(self) -> list[float]:
        shard = self.host.view(self.torch.bfloat16).reshape(-1, 8192)[:, 1024:2048]
        return self.arriving(
            self.words.reshape(-1, 4096)[:, 512:1024],
            lambda: [self.send(self.pooled(shard)).view(self.torch.int32)],
        )

    def transpose(self) -> list[float]:
        side = 1 << ((self.size // 4).bit_length() - 1) // 2
        halves = self.words.view(np.int16)[: side * side].reshape(side, side)
        expected = self.torch.from_numpy(halves).t().contiguous().numpy()
        matrix = self.up(halves).view(self.torch.bfloat16)
        return self.arriving(expected, lambda: [matrix.t().contiguous().view(self.torch.int16)])

    def offload_pass(self) -> list[float]:
        from accelerate import dispatch_model

        torch, count, size, budget = self.torch, 128, self.size // 16, 2 * self.size
        wanted, probe = 0.75 * size / (statistics.median(self.link()) * 1e9), 20_000_000
        # The fastest probe counts, since the first ones find the clock still low.
        probes = [self.timed(lambda: torch.cuda._sleep(probe))[1] for _ in range(8)]
        cycles = int(probe * wanted / min(probes))

        def layer(number: int) -> Array:
            module, words = torch.nn.Module(), self.words[: size // 4] ^ number
            module.weight = torch.nn.Parameter(torch.from_numpy(words).view(torch.float32), False)

            def forward(samples: Array) -> Array:
                torch.cuda._sleep(cycles)
                return torch.cat([samples, module.weight[:256].view(torch.int32)])

            module.forward = forward
            return module

        with ThreadPoolExecutor(8) as pool:
            model = torch.nn.Sequential(*pool.map(layer, range(count)))
        # Blocks that earlier rows left in the cache would change what allocating a layer costs.
        torch.cuda.empty_cache()
        nothing, before = self.send(self.host[:0]), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        # One layer's room stays free for the layer that is being brought in.
        places = {str(n): 0 if n < budget // size - 1 else "cpu" for n in range(count)}
        model = dispatch_model(model, places)

        def once(_: int) -> float:
            samples, seconds = self.timed(model, nothing)
            verify(self.fetch([samples]), self.words[:256] ^ np.arange(count)[:, None])
            # The samples are allowed a MiB on top.
            if (peak := torch.cuda.max_memory_allocated() - before) > budget + MIB:
                raise RuntimeError(f"a peak of {peak} bytes is over the budget")
            return count * size / seconds / 1e9

        return self.sample(once, most=2)


class Jax(Peer):
    def __init__(self, device: str, size: int, folder: Path, deadline: float) -> None:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        os.environ.pop("TF_FORCE_UNIFIED_MEMORY", None)
        import jax

        self.jax, self.device = jax, jax.devices(device)[0]
        self.device_name = self.device.device_kind
        super().__init__(size, folder, deadline)
        self.up = lambda words: jax.device_put(words, self.device)
        self.fetch, self.wait = self.gather, jax.block_until_ready
        self.spoil = lambda _: np.add(self.pages[:, 0], 1, out=self.pages[:, 0])

    def gather(self, arrays: list[Array]) -> Words:
        if len(arrays) == 1:
            return np.asarray(arrays[0])
        # One by one would be slow to fetch, and all at once slow to compile.
        join = self.jax.jit(self.jax.numpy.concatenate)
        return np.concatenate([join(arrays[n : n + 50]) for n in range(0, len(arrays), 50)])

    def upload(self) -> list[float]:
        return self.arriving(self.words, lambda: [self.up(self.words)])

    def download_new(self) -> list[float]:
        return self.leaving(self.words[None], lambda arrays: [np.asarray(arrays[0])])

    def upload_small(self) -> list[float]:
        hosts = list(self.pages[:10_000])
        return self.arriving(self.pages[:10_000], lambda: self.jax.device_put(hosts, self.device))

    def download_small(self) -> list[float]:
        return self.leaving(self.pages[:1000], self.jax.device_get)

    def round_trip(self) -> list[float]:
        return self.trips(lambda word: np.asarray(self.up(word)))


class Case(NamedTuple):
    name: str
    peer: str
    row: Callable[[Any], list[float]]
    unit: str = "GB/s"
    needs_cuda: bool = False


CASES = [
    Case("link", "torch", Torch.link, needs_cuda=True),
    Case("upload", "torch", Torch.upload),
    Case("upload", "torch pin_memory", Torch.upload_pinning, needs_cuda=True),
    Case("download", "torch", Torch.download),
    Case("download_new", "torch", Torch.download_new),
    Case("download_pinned", "torch pin_memory", Torch.download_pinned, needs_cuda=True),
    Case("load_file", "safetensors", Torch.load_file),
    Case("upload_small", "torch", Torch.upload_small),
    Case("download_small", "torch", Torch.download_small),
    Case("round_trip", "torch", Torch.round_trip, "us"),
    Case("alloc_free", "torch", Torch.alloc_free, "ns"),
    Case("launch", "torch", Torch.launch, "us"),
    Case("swap_blocks", "torch pin_memory", Torch.swap_blocks),
    Case("upload_columns", "torch pin_memory", Torch.upload_columns),
    Case("transpose", "torch", Torch.transpose),
    Case("offload_pass", "accelerate", Torch.offload_pass, needs_cuda=True),
    Case("upload", "jax", Jax.upload),
    Case("download_new", "jax", Jax.download_new),
    Case("download_small", "jax", Jax.download_small),
    Case("round_trip", "jax", Jax.round_trip, "us"),
    Case("upload_small", "jax", Jax.upload_small),
]


@functools.cache
def open_peer(is_jax: bool, settings: tuple[str, int, Path, float]) -> Peer:
    # What a library prints must not end up in the JSON.
    os.dup2(2, 1)
    return Jax(*settings) if is_jax else Torch(*settings)


def measure(case: Case, settings: tuple[str, int, Path, float]) -> tuple[str, list[float]]:
    # As in timeit, the collector does not run within a measurement.
    gc.disable()
    gc.collect()
    peer = open_peer(case.peer == "jax", settings)
    return peer.device_name, case.row(peer)


def run(cases: list[Case], device: str, size: int, folder: Path, deadline: float) -> dict[str, Any]:
    """Gives each library a process of its own, so that a crash or a hang is only a failed row."""
    versions = {p: found.version for p in PACKAGES for found in metadata.distributions(name=p)}
    report: dict[str, Any] = {"device_name": "", "versions": versions}
    report |= {"rows": [], "failed": [], "skipped": []}
    start = functools.cache(lambda _: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    for case in cases:
        row = {"name": case.name, "peer": case.peer}
        if case.needs_cuda and device != "cuda":
            report["skipped"].append(row | {"reason": "needs CUDA"})
            continue
        try:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            job = start(case.peer == "jax").submit(measure, case, (device, size, folder, deadline))
            report["device_name"], figures = job.result(left)
            value, spread = statistics.median(figures), [min(figures), max(figures)]
            report["rows"].append(row | {"unit": case.unit, "value": value, "spread": spread})
        except Exception as error:  # noqa: BLE001 - a peer may raise anything
            report["failed"].append(row | {"reason": repr(error)})
            if isinstance(error, BrokenExecutor):
                start.cache_clear()
    for process in multiprocessing.active_children():
        process.kill()
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="the rows to measure (default: all)")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--size", type=int, default=1024, metavar="MIB", help="of a large transfer")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=57, help="rows not done by then fail")
    arguments = parser.parse_args()
    if arguments.size < 1:
        parser.error("--size must be at least 1")
    if unknown := set(arguments.rows) - {case.name for case in CASES}:
        parser.error(f"there are no rows {sorted(unknown)}")
    cases = [case for case in CASES if not arguments.rows or case.name in arguments.rows]
    with tempfile.TemporaryDirectory() as folder:
        deadline = time.monotonic() + arguments.seconds
        report = run(cases, arguments.device, arguments.size * MIB, Path(folder), deadline)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print(report["device_name"], *map(" ".join, report["versions"].items()), sep=", ")
        for kind in ("rows", "skipped", "failed"):
            for row in report[kind]:
                figures = "{value:10.2f} {unit:5} {spread[0]:.2f} to {spread[1]:.2f}"
                text = figures.format(**row) if kind == "rows" else f"{kind}: {row['reason']}"
                print(f"{row['name']:17}{row['peer']:18}{text}")
    sys.exit(1 if report["failed"] else 0)


if __name__ == "__main__":
    main()
