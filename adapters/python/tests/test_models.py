"""Models of transformers, diffusers and PEFT, unmodified."""

import copy

import accelerate
import diffusers
import peft
import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download
from support import DEVICE, WIDTH, has_swapped, same, size_of, twins

from tensorferry.torch import offload

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 6}
DECODER = SIZES | {"vocab_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}


def llama():
    config = hf.LlamaConfig(**DECODER, tie_word_embeddings=True)
    return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def tokens():
    return torch.randint(3, 512, (2, 24), device=DEVICE)


def generate(model, ids, **options):
    options |= {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(ids, do_sample=False, **options)
    return output.sequences, output.logits


@pytest.mark.hub
@pytest.mark.parametrize(
    ("kind", "name"),
    [(hf.AutoModelForCausalLM, SMOLLM2), (hf.AutoModelForSeq2SeqLM, "google-t5/t5-small")],
)
def test_a_real_model_generates_the_same(kind, name):
    plain, model, handle = twins(kind.from_pretrained(name), "96MiB")
    text = "translate English to German: The ferry is late."
    ids = hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(DEVICE)
    same(generate(model, ids), generate(plain, ids))
    has_swapped(handle)


@pytest.mark.hub
@pytest.mark.parametrize("empty", [accelerate.init_empty_weights, lambda: torch.device("meta")])
def test_a_real_model_runs_from_its_files(empty):
    folder = snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
    plain = hf.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
    with empty():
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder))
    handle = offload(model.eval(), "96MiB", DEVICE, host_budget="64MiB", checkpoint=folder)
    ids = tokens()
    same(generate(model, ids)[1], generate(plain, ids)[1])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    has_swapped(handle)


@pytest.mark.hub
@torch.no_grad()
def test_a_real_vision_model_sees_the_same():
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    plain, model, handle = twins(model, "24MiB")
    image = torch.randn(1, 3, 96, 96, device=DEVICE)
    same(model(image).logits, plain(image).logits)
    has_swapped(handle)


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_a_mixture_of_experts_generates_the_same(experts):
    config = hf.MixtralConfig(**DECODER | {"intermediate_size": WIDTH // 2}, num_local_experts=8)
    options = {"dtype": torch.bfloat16, "experts_implementation": experts}
    plain, model, handle = twins(hf.AutoModelForCausalLM.from_config(config, **options).eval())
    ids = tokens()
    same(generate(model, ids), generate(plain, ids))
    has_swapped(handle)


def test_a_pipeline_shares_one_budget():
    width = 32
    unet = diffusers.UNet2DModel(16, 4, 4, block_out_channels=(width, 2 * width, 2 * width, width))
    vqvae = diffusers.VQModel(latent_channels=4, block_out_channels=(width,))
    pipeline = diffusers.LDMPipeline(vqvae, unet, diffusers.DDIMScheduler())
    plain = copy.deepcopy(pipeline).to(DEVICE)
    handle = offload(pipeline, max(size_of(unet) // 3, 4 << 20 if DEVICE == "cuda" else 0), DEVICE)
    assert pipeline.device.type == vqvae.device.type == DEVICE
    options = {"num_inference_steps": 3, "output_type": "np"}
    same(*(it(generator=torch.manual_seed(1), **options).images for it in (pipeline, plain)))
    has_swapped(handle)


def test_a_saved_model_loads_whole_and_the_budget_holds_afterwards(tmp_path):
    plain, model, handle = twins(llama())
    model.save_pretrained(tmp_path, max_shard_size=size_of(model) // 3)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    same(loaded.state_dict(), plain.state_dict())
    ids = tokens()
    same(model(ids).logits, plain(ids).logits)
    assert handle.stats()["live"] + handle.stats()["host_live"] > 0.6 * size_of(model)


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )


# At the end, PEFT compares the addresses of the embedding and the head.
@pytest.mark.filterwarnings("ignore:This takes the address")
@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_lora_is_added_merged_and_removed(safe_merge):
    plain, model, handle = twins(llama())
    both = [with_lora(plain), with_lora(model)]
    ids = tokens()
    for step in (
        lambda it: it.eval(),
        lambda it: it.merge_adapter(safe_merge=safe_merge) or it,
        lambda it: it.unmerge_adapter() or it,
        lambda it: it.merge_and_unload(safe_merge=safe_merge),
    ):
        both = [step(it) for it in both]
        same(*(it(ids).logits for it in both))
    assert type(model.model.layers[0].mlp.up_proj.weight) is not torch.nn.Parameter
    has_swapped(handle)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_lora_trains_the_same(is_checkpointed):
    plain, model, handle = twins(llama())
    ids = tokens()
    results = []
    for it in (with_lora(plain).train(), with_lora(model).train()):
        it.set_attn_implementation("eager")
        if is_checkpointed:
            it.gradient_checkpointing_enable()
        optimiser = torch.optim.AdamW(p for p in it.parameters() if p.requires_grad)
        for _ in range(3):
            it(ids, labels=ids, use_cache=False).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        results.append(peft.get_peft_model_state_dict(it))
    same(*results)
    has_swapped(handle)


@torch.no_grad()
def test_a_compiled_llama_settles():
    torch.compiler.reset()
    plain, model, handle = twins(llama())
    model.compile(backend="aot_eager")
    ids = tokens()
    model(ids)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(2):
            same(model(ids).logits, plain(ids).logits)
    has_swapped(handle)
