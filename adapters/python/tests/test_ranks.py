"""Real processes under torchrun, which read from a web server that counts each rank's bytes."""

import collections
import http.server
import re
import subprocess
import sys
import textwrap
import threading

import pytest
import torch
from safetensors.torch import save_file
from support import DEVICE, IS_CUDA, run, same

from tensorferry.torch import load_file

PRELUDE = f"""
import datetime, gc, os, sys
import pytest, torch, torch.distributed as dist
import tensorferry.torch._ranks
from tensorferry.errors import InvalidInputError, IoError
from tensorferry.torch import load_file

DEVICE = {DEVICE!r}
folder, url = sys.argv[1:]
# NCCL lets ranks share a card if it takes them for different hosts.
os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
dist.init_process_group({"nccl" if IS_CUDA else "gloo"!r}, timeout=datetime.timedelta(seconds=120))
rank, world = dist.get_rank(), dist.group.WORLD
tensorferry.torch._ranks.BLOCK = 1 << 20

def check(tensors, name, place=DEVICE):
    expected = load_file(f"{{folder}}/{{name}}", place)
    assert list(tensors) == list(expected)
    for key, it in expected.items():
        ours = tensors[key]
        assert (ours.dtype, ours.shape, ours.device) == (it.dtype, it.shape, it.device)
        assert torch.equal(ours.flatten().view(torch.uint8), it.flatten().view(torch.uint8)), key
"""


# While a group has a handle, gloo's threads run on, and abort if they meet Python's exit.
ENDING = """
world = pair = None
dist.destroy_process_group()
gc.collect()
"""


def weights():
    return {
        "embedding": torch.randn(3001, 1025).bfloat16(),
        "pairs": torch.randint(256, (1001, 999), dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "empty": torch.zeros(0, 3),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        **{f"odd.{n}": torch.randint(99, (n, 7), dtype=torch.int8) for n in range(1, 20)},
    }


@pytest.fixture
def server(tmp_path):
    """It serves `tmp_path`. A query names the rank, or says how to fail."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name, _, query = self.path[1:].partition("?")
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            if not (tmp_path / name).is_file():
                return self.send_error(404)
            if query.endswith("fail") and last - start > 100_000:
                return self.send_error(403)
            if query == "stall" or query == "stall-later" and start > 0:
                return self.rfile.read()
            data = (tmp_path / name).read_bytes()
            part = data[start : last + 1]
            served.sent[query] += len(part)
            self.send_response(206)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Length", len(part))
            self.send_header("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(data)}")
            self.end_headers()
            self.wfile.write(part)

    http.server.ThreadingHTTPServer.request_queue_size = 256
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.sent = collections.Counter()
        served.url = f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever).start()
        yield served
        served.shutdown()


def torchrun(ranks, program, folder, server):
    (folder / "main.py").write_text(PRELUDE + textwrap.dedent(program) + ENDING)
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [folder / "main.py", folder, server.url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280, check=False)
    assert done.returncode == 0, done.stderr


def test_a_url_loads_and_a_missing_object_is_not_found(tmp_path, server):
    tensors = {name: it for name, it in weights().items() if name != "pairs"}
    save_file(tensors, tmp_path / "model.safetensors")
    same(load_file(server.url, DEVICE), {name: it.to(DEVICE) for name, it in tensors.items()})
    with pytest.raises(FileNotFoundError, match="absent.*404"):
        load_file(f"{server.url}/absent")


@pytest.mark.parametrize("query", ["stall", "stall-later"])
def test_a_signal_ends_the_wait_for_a_server(tmp_path, server, query):
    save_file(weights(), tmp_path / "model")
    program = """
        import os, signal, sys
        from tensorferry.torch import load_file

        os.environ["TENSORFERRY_NETWORK_TIMEOUT"] = "1000"
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(2)
        try:
            load_file(sys.argv[1], DEVICE)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run(program, f"{server.url}/model?{query}") == "interrupted"


@pytest.mark.parametrize("ranks", [2, 4])
def test_each_rank_reads_its_share_and_ends_with_all(tmp_path, server, ranks):
    save_file(weights(), tmp_path / "model")
    shared = torch.randn(300, 500)
    torch.save({"a": shared, "b": shared, "turned": torch.randn(900, 700).T}, tmp_path / "tied")
    save_file({}, tmp_path / "none")
    program = """
        check(load_file(f"{url}/model?{rank}", DEVICE, group=world), "model")
        tied = load_file(f"{folder}/tied", group=world)
        check(tied, "tied", "cpu")
        assert tied["a"] is tied["b"] and load_file(f"{folder}/none", group=world) == {}
    """
    torchrun(ranks, program, tmp_path, server)
    share = (tmp_path / "model").stat().st_size / ranks
    # Opening fetches the first 64 KiB.
    assert len(server.sent) == ranks
    assert all(abs(sent - 65536 - share) < 4096 for sent in server.sent.values()), server.sent


def test_a_rank_that_fails_or_disagrees_fails_all(tmp_path, server):
    for name in "ab":
        save_file(weights(), tmp_path / name)
    program = """
        with pytest.raises(InvalidInputError, match="disagree"):
            load_file(f"{folder}/{'ab'[rank]}", DEVICE, group=world)
        with pytest.raises(IoError, match="rank 1.*absent" if rank == 0 else "absent"):
            load_file(f"{folder}/{['a', 'absent'][rank]}", DEVICE, group=world)
        with pytest.raises(IoError, match="403"):
            load_file(f"{url}/a?{['fail', ''][rank]}", DEVICE, group=world)
        with pytest.raises(RuntimeError, match="nowhere"):
            load_file(f"{folder}/a", ["nowhere", DEVICE][rank], group=world)
        check(load_file(f"{folder}/a", DEVICE, group=world), "a")

        pair = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=5))
        if rank == 0:
            with pytest.raises(RuntimeError, match="Timed out"):
                load_file(f"{folder}/a", group=pair)
        dist.barrier()
    """
    torchrun(2, program, tmp_path, server)
