"""Compares the generate example's logits and text with Hugging Face transformers' in float32.

Needs torch and transformers.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

TOKENS = 16
# Of the largest difference, relative to the largest logit.
TOLERANCE = 1e-3


def write_random_model(folder: Path) -> str:
    """Writes SmolLM2-135M's architecture with random weights, and returns a prompt for it."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 100000.0},
        tie_word_embeddings=True,
        initializer_range=0.04,
        eos_token_id=None,
    )
    model = LlamaForCausalLM(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(49152)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return "w504 w3575 w282 w4649 w49151"


def reference(name: str, tokenizer: Tokenizer, prompt: str) -> tuple[str, np.ndarray[Any, Any]]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.tensor([tokenizer.encode(prompt).ids])
    made = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    text = tokenizer.decode(made.sequences[0, ids.shape[1] :].tolist())
    return text, torch.cat(made.logits).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the generate example")
    parser.add_argument("--model", help="a name or a folder; by default random weights")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--device", nargs="+", default=["auto"])
    parser.add_argument("--budget", nargs="+", default=["96MiB", "none"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model:
            name, prompt = arguments.model, arguments.prompt
            tokenizer = AutoTokenizer.from_pretrained(name).backend_tokenizer
        else:
            name, prompt = folder, write_random_model(Path(folder))
            tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        text, expected = reference(name, tokenizer, prompt)
        print(f"transformers: {text!r}", flush=True)
        failed = False
        for device in arguments.device:
            for budget in arguments.budget:
                command = [arguments.binary, f"--model={name}", f"--prompt={prompt}"]
                command += [f"--device={device}", f"--tokens={TOKENS}", f"--logits={folder}/logits"]
                command += [] if budget == "none" else [f"--budget={budget}"]
                printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
                actual = np.fromfile(f"{folder}/logits", np.float32).reshape(expected.shape)
                error = float(np.abs(actual - expected).max() / np.abs(expected).max())
                agrees = printed.stdout == f"{text}\n" and error < TOLERANCE
                verdict = "ok" if agrees else f"FAILED with {printed.stdout!r}"
                print(f"{device}, budget {budget}: {verdict}, error {error:.1e}", flush=True)
                failed |= not agrees
    sys.exit(failed)


if __name__ == "__main__":
    main()
