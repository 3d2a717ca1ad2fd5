"""However a model uses its weights, it gives the plain model's bits."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, IS_CUDA, LAYER, WIDTH, batch, has_swapped, mlp, same, size_of, twins
from torch import nn

import tensorferry as tf
from tensorferry.torch import offload


class Odd(nn.Module):
    """Uses its children's weights without calling them."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.transposed = nn.Parameter(torch.randn(WIDTH, WIDTH).T / 50)
        self.complex = nn.Parameter(torch.randn(WIDTH, WIDTH // 2, dtype=torch.cfloat) / 50)
        self.register_buffer("table", torch.randn(WIDTH, WIDTH) / 50, persistent=False)
        self.register_buffer("odd", torch.arange(3, dtype=torch.uint8))
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.cached = None

    def forward(self, x):
        a, b, c, d = (layer.weight for layer in self.layers)
        if self.cached is None:
            self.cached = {"view": a.detach().T, "halves": b.data.chunk(2)}
        x = x.to(a.device) @ self.cached["view"]
        x = torch.cat([F.linear(x, half) for half in self.cached["halves"]], -1)
        x = F.linear(x.transpose(0, 1), c).transpose(0, 1) + c[3] + c[:, 5] + c.diagonal()
        x = torch.einsum("...i,ji->...j", x, d.reshape(WIDTH, 2, -1).flatten(1)) @ self.transposed
        x = x + a[:2].to_sparse().to_dense()[1]
        x = x + (x.float().cfloat() @ self.complex.conj()).imag.sum()
        x = x + d.view(torch.int32)[0].remainder(3) + torch.ops.aten._unsafe_view(d, [-1])[7]
        return (
            torch.tensordot(x.float(), self.table, 1) * self.odd[1]
            + self.empty.sum()
            + a[0, 0].item()
        )


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 3)
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)

    def forward(self, x):
        x = self.layers(x)
        return self.attention(x, x[:, :3], x[:, :3])[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.GRU(WIDTH, WIDTH // 4) for _ in range(4))
        self.tail = mlp(4)

    def forward(self, x):
        return self.tail(torch.cat([layer(x)[0] for layer in self.layers], -1))


def convolutional():
    channels = WIDTH // 4
    block = lambda: [nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels)]
    blocks = [*block(), *block(), *block(), *block(), *block(), *block()]
    return nn.Sequential(nn.Unflatten(2, (4, -1)), Permute(), *blocks).to(
        memory_format=torch.channels_last
    )


class Permute(nn.Module):
    def forward(self, x):
        return x.permute(0, 3, 1, 2)


def normalised():
    model = mlp()
    nn.utils.parametrizations.weight_norm(model[0])
    nn.utils.parametrizations.spectral_norm(model[2])
    return model


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("build", [Odd, Encoder, Recurrent, convolutional, normalised])
def test_any_model_in_any_mode(build, mode, autocast):
    plain, model, handle = twins(build().eval())
    with mode(), torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        for _ in range(4):
            x = batch(3, 16)
            same(model(x), plain(x))
    has_swapped(handle)


def test_an_offload_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        plain, model, _ = twins(mlp())
    x = batch()
    with torch.no_grad():
        same(model(x), plain(x))


def test_running_statistics_are_written_although_no_schema_says_so():
    model = nn.Sequential(*(nn.BatchNorm1d(WIDTH * WIDTH // 4) for _ in range(6)))
    plain, model, handle = twins(model, 2 * LAYER)
    for _ in range(3):
        x = torch.randn(4, WIDTH * WIDTH // 4, device=DEVICE)
        same(model(x), plain(x))
    same(model.state_dict(), plain.state_dict())
    has_swapped(handle)


def test_weights_that_overlap_or_are_tied_are_stored_once_and_stay_so():
    def build():
        torch.manual_seed(0)
        model = mlp().requires_grad_(False).to(DEVICE)
        model[14].weight = model[0].weight
        model[12].weight.data = model[2].weight.data.T
        model[4].row = model[4].weight[1]
        return model

    plain, model = build(), build()
    handle = offload(model, 4 * LAYER, DEVICE)
    assert model[14].weight is model[0].weight
    handle.sleep()
    assert handle.stats()["host_live"] < 6.5 * LAYER
    handle.wake()
    x = batch()
    for change in (
        lambda: None,
        handle.sleep,
        lambda: handle.set_budget(20 * LAYER),
        handle.remove,
    ):
        change()
        for it in (plain, model):
            it[2].weight[0] += 1
            it[4].row += 1
        same(model(x), plain(x))


def test_only_the_experts_that_a_pass_uses_move():
    experts = nn.ParameterList([torch.randn(8, WIDTH // 2, WIDTH) for _ in range(6)])
    plain, experts, handle = twins(experts, 9 * LAYER, pack="off")
    handle.sleep()
    before = handle.stats()["bytes_to_device"]
    x = batch()
    for layer, expert in itertools.product(range(6), [1, 6]):
        same(F.linear(x, experts[layer][expert]), F.linear(x, plain[layer][expert]))
    assert handle.stats()["bytes_to_device"] - before == 12 * LAYER // 2


def test_an_exception_in_an_operation_holds_no_memory():
    plain, model, handle = twins(mlp(), 2 * LAYER + LAYER // 2)
    leased = handle.stats()["leased"]
    kept = []
    for layer in model[::2]:
        with pytest.raises(RuntimeError, match="shapes") as caught:
            layer(batch()[:, 1:])
        kept.append(caught)
    with pytest.raises(tf.FullNowError, match="raise the budget") as caught:
        torch.cat([layer.weight for layer in model[::2]])
    assert handle.stats()["leased"] == leased
    x = batch()
    same(model(x), plain(x))


def test_threads_and_side_streams_share_a_tight_budget():
    plain, model, handle = twins(mlp().requires_grad_(False), 2 * LAYER + LAYER // 2)

    def passes(x):
        stream = torch.cuda.Stream() if IS_CUDA else None
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            outputs = [model(x) for _ in range(10)]
            for output in outputs:
                same(output, plain(x))

    inputs = [batch(4 * WIDTH) for _ in range(4)]
    if IS_CUDA:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(passes, inputs))
    has_swapped(handle)


def test_a_budget_of_most_of_the_model_moves_little_more_than_the_excess():
    model = mlp(40)
    excess = size_of(model) // 5
    _, model, handle = twins(model, size_of(model) - excess, pack="off")
    x = batch()
    moved = []
    for _ in range(9):
        model(x)
        handle._pool.device.sync()
        moved.append(handle.stats()["bytes_to_device"])
    assert excess <= (moved[-1] - moved[-5]) / 4 <= excess + 4 * LAYER


@pytest.mark.parametrize("is_compiled_first", [False, True])
@pytest.mark.parametrize("budget", [3 * LAYER, 30 * LAYER])
def test_a_compiled_model_is_not_compiled_again(is_compiled_first, budget):
    torch.compiler.reset()
    model = mlp().to(DEVICE)
    x = batch()
    compiled = torch.compile(model, backend="aot_eager")
    with torch.no_grad():
        expected = compiled(x) if is_compiled_first else model(x)
        offload(model, budget, DEVICE)
        same(compiled(x), expected)
        with torch.compiler.set_stance("fail_on_recompile"):
            for _ in range(3):
                same(compiled(x), expected)


def test_a_quantised_weight_offloads_its_inner_tensors():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = mlp(12)
    quantize_(model, Int8WeightOnlyConfig())
    kind = type(model[0].weight)
    plain, model, handle = twins(model, LAYER)
    assert type(model[0].weight) is kind and model[0].weight.device.type == DEVICE
    x = batch()
    for _ in range(2):
        same(model(x), plain(x))
    has_swapped(handle)
    handle.remove(DEVICE)
    same(model(x), plain(x))


def test_a_librarys_own_kind_of_parameter_keeps_its_class_and_attributes():
    class Scaled(nn.Parameter):
        def scaled(self):
            return self * self.scale

    model = mlp()
    model[0].weight = Scaled(model[0].weight.data)
    model[0].weight.scale = 3
    expected = model[0].weight.scaled().to(DEVICE)
    handle = offload(model, 3 * LAYER, DEVICE)
    assert isinstance(model[0].weight, Scaled)
    same(model[0].weight.scaled(), expected)
    handle.remove()
    assert type(model[0].weight) is Scaled and model[0].weight.scale == 3


def test_pytorch_running_out_of_memory_says_what_to_lower():
    class Greedy(nn.Module):
        def forward(self, x):
            if IS_CUDA:
                torch.empty(1 << 50, device=DEVICE)
            raise torch.OutOfMemoryError("out of memory.")

    _, model, _ = twins(nn.Sequential(mlp(), Greedy()))
    with pytest.raises(torch.OutOfMemoryError, match=r"out of memory.*set_budget\(\)"):
        model(batch())
