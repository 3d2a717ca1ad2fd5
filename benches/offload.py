#!/usr/bin/env python3
"""Times PyTorch models under 2 GiB of a GPU, with tensorferry and with other offloaders.

    pip install ./adapters/python torch transformers accelerate diffusers peft
    benches/offload.py --json offload.json

Each contender runs in a fresh process, which loads the model from a cached file as a user would.
The models are random, and each takes about 7.5 GB of the temporary folder while it is measured.
"""

# ruff: noqa: ANN401

import argparse
import hashlib
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
import diffusers
import peft
import safetensors.torch
import tensorferry.torch
import torch
import transformers
from diffusers import FluxTransformer2DModel
from diffusers.hooks import apply_group_offloading
from transformers import LlamaForCausalLM, Qwen3MoeForCausalLM

transformers.logging.disable_progress_bar()

BUDGET = 2 << 30
DECODER = {"vocab_size": 32000, "num_attention_heads": 32, "max_position_embeddings": 8192}


def llama(layers: int) -> Any:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    return LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **DECODER, **sizes))


def experts(layers: int) -> Any:
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 1152, "num_experts": 32}
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers, num_experts_per_tok=4, **DECODER, **sizes
    )
    return Qwen3MoeForCausalLM(config)


def flux(layers: int) -> Any:
    return FluxTransformer2DModel(
        num_layers=max(1, layers * 3 // 8), num_single_layers=layers * 3 // 4
    )


def predict(model: Any, tokens: int) -> Any:
    with torch.no_grad():
        return model(torch.randint(32000, (1, tokens), device="cuda"), use_cache=False).logits


def denoise(model: Any, tokens: int) -> Any:
    noise = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    inputs = noise(1, tokens, 64), noise(1, 512, 4096), noise(1, 768), noise(1)
    with torch.no_grad():
        return model(*inputs, img_ids=noise(tokens, 3), txt_ids=noise(512, 3)).sample


def train(model: Any, tokens: int) -> Any:
    ids = torch.randint(32000, (1, tokens), device="cuda")
    model.zero_grad()
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.detach()


@dataclass
class Workload:
    kind: Any
    build: Callable[[int], Any]
    step: Callable[[Any, int], Any]
    tokens: list[int]
    contenders: list[str]


def with_accelerate(model: Any) -> None:
    limits = {0: BUDGET, "cpu": 1 << 40}
    whole = list(next((it._no_split_modules for it in model.modules() if is_pretrained(it)), []))
    places = accelerate.infer_auto_device_map(model, limits, no_split_module_classes=whole)
    accelerate.dispatch_model(model, places)


def is_pretrained(module: Any) -> bool:
    return isinstance(module, transformers.PreTrainedModel | diffusers.ModelMixin)


def with_diffusers(model: Any, level: str) -> None:
    # It looks for blocks only among a module's own children.
    if level == "block_level" and hasattr(model, "lm_head"):
        model.lm_head.cuda()
        model = model.model
    options = {"num_blocks_per_group": 1, "use_stream": True, "record_stream": True}
    apply_group_offloading(model, torch.device("cuda"), offload_type=level, **options)


CONTENDERS: dict[str, Callable[[Any], Any]] = {
    "resident": lambda model: model.cuda(),
    "accelerate": with_accelerate,
    "diffusers by leaf": partial(with_diffusers, level="leaf_level"),
    "diffusers by block": partial(with_diffusers, level="block_level"),
    "tensorferry": partial(tensorferry.torch.offload, budget=BUDGET, progress=False),
    "tensorferry, raw": partial(
        tensorferry.torch.offload, budget=BUDGET, pack="off", progress=False
    ),
    "tensorferry, fitting": partial(tensorferry.torch.offload, progress=False),
}
EVERYONE = list(CONTENDERS)
WORKLOADS = {
    "llama": Workload(LlamaForCausalLM, llama, predict, [1, 2048, 8192], EVERYONE),
    "lora": Workload(LlamaForCausalLM, llama, train, [2048], EVERYONE[:5]),
    "experts": Workload(Qwen3MoeForCausalLM, experts, predict, [1, 2048], EVERYONE[:5]),
    "flux": Workload(FluxTransformer2DModel, flux, denoise, [4096], EVERYONE[:5]),
}
LOADERS = {"safetensors": safetensors.torch.load_file, "tensorferry": tensorferry.torch.load_file}


def random_model(name: str, layers: int) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return WORKLOADS[name].build(layers).bfloat16()


def write(name: str, folder: Path) -> str:
    random_model(name, 16).save_pretrained(folder, max_shard_size="100GB")
    return str(torch.cuda.get_device_name())


def memory(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) << 10


def timed(work: Callable[[], Any]) -> float:
    """It waits for no other stream, so nothing is prefetched while the clock stands still."""
    torch.cuda.current_stream().synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.current_stream().synchronize()
    seconds = time.perf_counter() - start
    del result
    return seconds


def measure(name: str, contender: str, folder: Path, passes: int) -> dict[str, Any]:
    workload = WORKLOADS[name]
    # What PyTorch takes for itself, with this model's kernels loaded.
    small = random_model(name, 1)
    for tokens in workload.tokens:
        workload.step(small, tokens)
    del small
    torch.cuda.empty_cache()
    own = memory("VmRSS")

    model = workload.kind.from_pretrained(folder, torch_dtype=torch.bfloat16)
    size = sum(parameter.nbytes for parameter in model.parameters())
    if workload.step is train:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    row: dict[str, Any] = {"ms": {}, "output": {}}
    row["setup_s"] = timed(lambda: CONTENDERS[contender](model))
    torch.cuda.reset_peak_memory_stats()
    for tokens in workload.tokens:
        step = partial(workload.step, model, tokens)
        times = [1e3 * timed(step) for _ in range(passes + (4 if not row["ms"] else 1))]
        row.setdefault("first_ms", times[:4])
        row["ms"][tokens] = statistics.median(times[-passes:])
        torch.manual_seed(1)
        output = step().flatten()[-65536:].float().cpu()
        row["output"][tokens] = hashlib.sha256(output.numpy()).hexdigest()[:16]
    free, total = torch.cuda.mem_get_info()
    row["device_gb"] = (total - free) / 1e9
    return row | {
        "peak_host": (memory("VmHWM") - own) / size,
        "host": (memory("VmRSS") - own) / size,
    }


def load(loader: str, file: Path) -> float:
    torch.zeros(1, device="cuda")
    return file.stat().st_size / 1e9 / timed(lambda: LOADERS[loader](file, "cuda"))


def fresh(work: Callable[..., Any], *arguments: Any) -> Any:
    """The process inherits nothing but the imports, which must not start CUDA."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    multiprocessing.set_forkserver_preload(
        ["accelerate", "peft", FluxTransformer2DModel.__module__]
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=EVERYONE)
    parser.add_argument("--passes", type=int, default=5)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    libraries = (torch, transformers, accelerate, diffusers, peft, safetensors)
    report: dict[str, Any] = {"versions": {it.__name__: it.__version__ for it in libraries}}
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            report["device"] = fresh(write, name, folder)
            rows = report[name] = {}
            for contender in (
                it for it in WORKLOADS[name].contenders if it in arguments.contenders
            ):
                try:
                    rows[contender] = fresh(measure, name, contender, folder, arguments.passes)
                except (RuntimeError, ValueError) as error:
                    rows[contender] = {"error": f"{type(error).__name__}: {error}"[:300]}
                print(name, contender, json.dumps(rows[contender]), flush=True)
            if name == "llama":
                file = folder / "model.safetensors"
                rounds = [{it: fresh(load, it, file) for it in LOADERS} for _ in range(3)]
                report["load_gb_s"] = {
                    it: statistics.median(r[it] for r in rounds) for it in LOADERS
                }
                print("load_file", rounds, flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
