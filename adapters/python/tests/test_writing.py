"""Writes, gradients, and other ways to a weight's value."""

import copy
import io

import pytest
import torch
from support import DEVICE, IS_CUDA, LAYER, WIDTH, batch, has_swapped, mlp, same, twins
from torch import nn

import tensorferry as tf
from tensorferry.torch import offload

STREAMING = 3 * LAYER
RESIDENT = 30 * LAYER


def assign(weight, value):
    weight.data = value


WRITES = {
    "in place": lambda it: it[0].weight.mul_(2),
    "data": lambda it: it[0].weight.data.add_(it[2].weight),
    "view": lambda it: it[0].weight.T[3:9].zero_(),
    "index": lambda it: it[0].weight.__setitem__(torch.tensor([1, 5]), 7.0),
    "out": lambda it: torch.add(it[2].weight, 1, out=it[0].weight),
    "itself": lambda it: it[0].weight[:4].copy_(it[0].weight[4:8]),
    "foreach": lambda it: torch._foreach_mul_([it[0].weight, it[2].weight], 3),
    "init": lambda it: nn.init.eye_(it[0].weight),
    "state": lambda it: it.state_dict()["0.weight"].fill_(0.5),
    "load": lambda it: it.load_state_dict({k: v.cpu() * 2 for k, v in it.state_dict().items()}),
    "assigned": lambda it: assign(it[0].weight, it[2].weight.T * 2),
    "assigned cast": lambda it: assign(it[0].weight, it[0].weight.half().float()),
    "replaced": lambda it: setattr(it[0], "weight", nn.Parameter(it[2].weight + 1)),
    "rewrapped": lambda it: setattr(it[0], "weight", nn.Parameter(it[2].weight)),
    "set": lambda it: it[0].weight.set_(it[2].weight + 1),
    "shallow copy": lambda it: copy.copy(it[0].weight).zero_(),
    "all at once": lambda it: torch._foreach_add_(list(it.parameters()), 0.25),
    "dtype": lambda it: it.bfloat16().float(),
    "device": lambda it: it.cpu().to(DEVICE),
}


@pytest.mark.parametrize("budget", [STREAMING, RESIDENT])
@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_a_write_takes_effect_and_outlasts_every_move(write, budget):
    plain, model, handle = twins(mlp(), budget)
    x = batch()
    model(x)
    WRITES[write](plain)
    WRITES[write](model)
    for move in (handle.stats, handle.sleep, handle.wake, lambda: handle.remove(DEVICE)):
        move()
        same(model(x), plain(x))


@torch.no_grad()
def test_a_write_that_cannot_take_effect_raises():
    plain, model, _ = twins(mlp())
    with pytest.raises(tf.UnsupportedError, match="assign its .data"):
        model[0].weight.t_()
    with pytest.raises(tf.UnsupportedError, match="use the tensor"):
        model[0].weight.untyped_storage().fill_(0)
    with pytest.raises(tf.UnsupportedError, match="clone"):
        plain[0].weight.set_(model[0].weight)
    with pytest.raises(RuntimeError, match="incompatible"):
        plain[0].weight.data = model[0].weight
    same(model[0].weight, plain[0].weight)


@torch.no_grad()
def test_a_cast_and_a_deep_copy_are_values_of_their_own():
    plain, model, _ = twins(mlp())
    half, twin = model[0].weight.half(), copy.deepcopy(model)
    model[0].weight.zero_()
    same(half, plain[0].weight.half())
    half[1:] *= 2
    twin[2].weight.zero_()
    same(half[1], plain[0].weight[1].half() * 2)
    same([twin[0].weight, model[2].weight], [plain[0].weight, plain[2].weight])
    assert isinstance(twin[0].weight, nn.Parameter)


@torch.no_grad()
def test_a_view_from_when_the_model_fitted_stays_an_alias():
    plain, model, handle = twins(mlp(), RESIDENT)
    row = model[0].weight[3]
    with pytest.warns(UserWarning, match="0.weight: a view"):
        handle.set_budget(4 * LAYER)
    row += 1
    model[0].weight[3] += 1
    same(row, plain[0].weight[3].add_(1).add_(1))
    del row
    handle.sleep()
    assert handle.stats()["reserved"] == 0
    same(model.state_dict(), plain.state_dict())


def test_an_address_stays_valid_and_what_is_written_there_is_kept():
    plain, model, handle = twins(mlp().requires_grad_(False), STREAMING)
    with pytest.warns(UserWarning, match="outside the budget"):
        addresses = [layer.weight.data.data_ptr() for layer in model[::2]]
    x = batch()
    same(model(x), plain(x))
    assert addresses == [layer.weight.data_ptr() for layer in model[::2]]
    torch.from_dlpack(model[0].weight)[0] = plain[0].weight[0] = 5
    handle.sleep()
    assert handle.stats()["host_live"] > 4 * LAYER
    same(model(x), plain(x))


def test_a_weight_prints_and_pickles_as_its_values():
    plain, model, _ = twins(mlp())
    assert model[0].weight[0].tolist() == plain[0].weight[0].tolist()
    assert f"{model[0].weight[0, 0]:.4f}" in repr(model[0].weight)
    for saved in (model.state_dict(), model):
        file = io.BytesIO()
        torch.save(saved, file)
        file.seek(0)
        loaded = torch.load(file, DEVICE, weights_only=saved is not model)
        same(loaded.state_dict() if saved is model else loaded, plain.state_dict())


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_pass_through_frozen_weights_within_the_budget(autocast):
    plain, model, handle = twins(mlp().requires_grad_(False), STREAMING)
    saved = []
    gradients = []
    for it in (plain, model):
        x = torch.ones(4, WIDTH, device=DEVICE, requires_grad=True)
        saved.clear()
        pack = lambda tensor: saved.append(tensor) or tensor
        with (
            torch.autocast(DEVICE, torch.bfloat16, enabled=autocast),
            torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor),
        ):
            loss = it(x).sum()
        gradients += torch.autograd.grad(loss, x)
    same(*gradients)
    assert sum(tensor.nbytes for tensor in saved if type(tensor) is torch.Tensor) < LAYER
    has_swapped(handle)


@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_offloaded_weights_train_as_plain_ones_do(kind):
    plain, model, handle = twins(mlp(), STREAMING)
    optimisers = [torch.optim.AdamW(it.parameters(), **kind) for it in (plain, model)]
    seen = []
    model[0].weight.register_hook(seen.append)
    for budget in (RESIDENT, STREAMING, STREAMING):
        x = batch()
        for it, optimiser in zip((plain, model), optimisers, strict=True):
            optimiser.zero_grad()
            it(x).square().sum().backward()
        handle.set_budget(budget)
        for optimiser in optimisers:
            optimiser.step()
    same(model.state_dict(), plain.state_dict())
    assert len(seen) == 3


def test_a_view_that_a_module_keeps_follows_its_weight_and_passes_gradients_on():
    model = mlp()
    model[0].views = {"transposed": model[0].weight.t()}
    handle = offload(model, STREAMING, DEVICE)
    for change in (handle.stats, lambda: handle.set_budget(RESIDENT), handle.remove):
        change()
        weight, view = model[0].weight, model[0].views["transposed"]
        weight.data.add_(1)
        same(view, weight.T)
        same(torch.autograd.grad(view[0].sum(), weight)[0][:, 0].sum().item(), float(WIDTH))
        del weight, view


@torch.no_grad()
def test_a_resident_weight_that_leaves_for_shared_memory_keeps_its_writes():
    model = mlp()
    handle = offload(model, RESIDENT, "cpu")
    model.share_memory()[0].weight.zero_()
    handle.sleep()
    assert not model[0].weight.any()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused():
    with pytest.raises(tf.UnsupportedError, match="TorchScript"):
        offload(torch.jit.script(mlp()), device=DEVICE)
    with pytest.raises(tf.UnsupportedError, match="TorchScript"):
        torch.jit.trace(twins(mlp())[1], batch())


def test_a_gradient_that_would_be_lost_raises():
    _, model, handle = twins(mlp(), RESIDENT)
    loss = model(batch()).sum()
    with pytest.warns(UserWarning, match="autograd graph"):
        handle.sleep()
    with pytest.raises(tf.UnsupportedError, match="between steps"):
        loss.backward()


if IS_CUDA:

    @torch.no_grad()
    def test_a_write_on_one_stream_is_seen_on_another_and_survives_eviction():
        plain, model, _ = twins(mlp(), STREAMING)
        x = batch(4 * WIDTH)
        side = torch.cuda.Stream()
        for _ in range(5):
            with torch.cuda.stream(side):
                torch.cuda._sleep(50_000_000)
                model[0].weight.add_(0.01)
            plain[0].weight.add_(0.01)
            same(model(x), plain(x))
