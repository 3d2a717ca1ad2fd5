"""The options of `offload`, and the handle."""

import copy
import gc
import itertools
import signal

import pytest
import safetensors.torch
import torch
from support import DEVICE, LAYER, WIDTH, batch, has_swapped, mlp, same, size_of, twins
from torch import nn

import tensorferry as tf
from tensorferry.torch import offload, save_file


def is_plain(model):
    return all(type(parameter) is nn.Parameter for parameter in model.parameters())


def test_a_model_that_fits_is_plain_and_moves_nothing():
    model = mlp()
    x = batch()
    expected = model.to(DEVICE)(x)
    handle = offload(model, device=DEVICE)
    before = handle.stats()
    same(model(x), expected)
    assert is_plain(model) and before["leased"] >= size_of(model) and before["host_live"] == 0
    assert handle.stats()["bytes_to_device"] == before["bytes_to_device"]


@pytest.mark.parametrize("budget", [3 * LAYER, 30 * LAYER])
def test_sleep_frees_all_and_keeps_buffers_that_no_checkpoint_has(budget):
    model = mlp()
    model.register_buffer("noise", torch.randn(9), persistent=False)
    plain, model, handle = twins(model, budget)
    x = batch()
    for _ in range(2):
        handle.sleep()
        assert handle.stats()["reserved"] == 0
        handle.wake()
        assert handle.stats()["live"] >= LAYER
        same([model(x), model.noise], [plain(x), plain.noise])


def test_a_budget_changes_both_ways_or_not_at_all():
    plain, model, handle = twins(mlp())
    x = batch()
    for budget in (20 * LAYER, 2 * LAYER, 6 * LAYER):
        handle.set_budget(budget)
        for bad, kind in [(LAYER // 2, tf.NeverFitsError), ("lots", ValueError)]:
            with pytest.raises(kind):
                handle.set_budget(bad)
        same(model(x), plain(x))
        assert handle.stats()["reserved"] <= handle.stats()["budget"] == budget
        assert is_plain(model) == (budget > size_of(model))


def test_remove_gives_back_the_same_parameters_where_they_were():
    model = mlp()
    parameters = list(model.parameters())
    plain, model, handle = twins(model)
    model(batch()).sum().backward()
    handle.remove()
    assert is_plain(model) and list(map(id, model.parameters())) == list(map(id, parameters))
    assert not vars(model[0].weight) and not model._forward_hooks and not model._state_dict_hooks
    assert model[0].weight.grad.device.type == "cpu"
    same(model.state_dict(), plain.cpu().state_dict())
    assert [handle.stats()[name] for name in ("reserved", "host_live")] == [0, 0]


def test_models_share_a_budget_and_a_deleted_one_is_freed():
    first_plain, first, handle = twins(mlp(), 10 * LAYER)
    second = mlp()
    x = batch()
    expected = second.to(DEVICE)(x)
    handle.add([second.cpu()])
    for _ in range(2):
        same([first(x), second(x)], [first_plain(x), expected])
    has_swapped(handle)
    del first, second
    gc.collect()
    handle._pool.device.trim()
    assert [handle.stats()[name] for name in ("live", "host_live")] == [0, 0]


def test_excluded_weights_are_ordinary_and_outside_the_budget():
    plain, model, handle = twins(mlp(), 2 * LAYER, exclude=["0", "1?.weight"])
    handle.sleep()
    assert [type(it.weight) is nn.Parameter for it in model[::2]] == [
        True,
        *[False] * 4,
        *[True] * 3,
    ]
    x = batch()
    same(model(x), plain(x))


def test_what_exceeds_the_host_spills(tmp_path):
    plain, model, handle = twins(mlp(12), 2 * LAYER, host_budget=3 * LAYER, spill_dir=tmp_path)
    x = batch()
    same(model(x), plain(x))
    assert handle.stats()["spilled"] > 0 and handle.stats()["peak_host"] <= 3 * LAYER


@pytest.mark.parametrize(
    ("kind", "cause", "options"),
    [
        (tf.NeverFitsError, r"0\.weight takes", {"budget": LAYER // 2}),
        (tf.FullNowError, "host", {"budget": 2 * LAYER, "host_budget": 2 * LAYER}),
        (ValueError, "name 'typo'", {"exclude": "typo"}),
        (tf.UnsupportedError, "meta", {"device": "meta"}),
        (FileNotFoundError, "absent", {"checkpoint": "absent"}),
    ],
)
def test_a_refusal_leaves_the_plain_model(kind, cause, options):
    model = mlp()
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(kind, match=cause):
        offload(model, **{"device": DEVICE} | options)
    assert is_plain(model)
    same(dict(model.state_dict()), expected)


@pytest.mark.parametrize("budget", [3 * LAYER, 30 * LAYER])
def test_a_second_offload_takes_over_but_shares_no_part(budget):
    plain, model, first = twins(mlp(), budget)
    with pytest.raises(ValueError, match="add\\(\\) to that handle"):
        offload(model[0], device=DEVICE)
    twin = copy.deepcopy(model)
    second = offload([model, {"copy": twin}], 4 * LAYER, DEVICE, exclude="0.2")
    first.remove()
    assert first.stats()["reserved"] == 0 and type(model[2].weight) is nn.Parameter
    x = batch()
    same([model(x), twin(x)], [plain(x)] * 2)
    has_swapped(second)
    second.remove()
    assert is_plain(twin) and not twin._forward_hooks


def test_a_model_runs_where_only_both_budgets_together_hold_it():
    plain, model, handle = twins(mlp(16), 10 * LAYER, host_budget=11 * LAYER, pack="off")
    with pytest.raises(tf.FullNowError):
        handle.set_budget(2 * LAYER)
    assert handle.stats()["budget"] == 10 * LAYER
    x = batch()
    same(model(x), plain(x))


def test_ctrl_c_between_two_steps_of_a_change_leaves_the_plain_model(monkeypatch):
    swap = torch._C._swap_tensor_impl
    calls = itertools.count()

    def interrupted(*tensors):
        swap(*tensors)
        if next(calls) == when:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(torch._C, "_swap_tensor_impl", interrupted)
    model = mlp()
    x = batch().cpu()
    expected = model(x)
    for when in (0, 5, 17):  # noqa: B007
        calls = itertools.count()
        with pytest.raises(KeyboardInterrupt):
            offload(model, 4 * LAYER, DEVICE)
        assert is_plain(model)
        same(model(x), expected)


def test_a_trace_names_the_weights_that_moved(tmp_path):
    _, model, handle = twins(mlp())
    with handle.trace(tmp_path / "trace.json"):
        model(batch())
    assert ".weight" in (tmp_path / "trace.json").read_text()


def test_a_checkpoint_whose_values_differ_overrules_a_tie(tmp_path):
    plain = mlp(3)
    plain[4].weight.data = plain[0].weight.data.clone()
    save_file(plain.state_dict(), tmp_path / "a.safetensors")
    model = mlp(3).to("meta")
    model[2].weight = model[4].weight = model[0].weight
    offload(model, device=DEVICE, checkpoint=tmp_path)
    assert model[4].weight is model[0].weight
    same(model.state_dict(), plain.to(DEVICE).state_dict())


def with_statistics():
    image = nn.Conv2d(WIDTH, WIDTH // 4, 2).to(memory_format=torch.channels_last)
    norm = nn.BatchNorm1d(WIDTH)
    norm.running_mean.normal_()
    return nn.ModuleDict({"layers": nn.Sequential(norm, mlp(12)), "image": image}).eval()


@pytest.mark.filterwarnings("ignore:This takes the address")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_meta_model_runs_from_a_checkpoint_beyond_both_budgets(tmp_path, dtype):
    plain = with_statistics()
    save_file(
        {k: v.contiguous() for k, v in plain.state_dict().items()}, tmp_path / "a.safetensors"
    )
    plain.to(DEVICE, dtype)
    with torch.device("meta"):
        model = with_statistics().to(dtype)
    with pytest.raises(ValueError, match="give a checkpoint"):
        offload(model, device=DEVICE)
    limit = 3 * LAYER * dtype.itemsize // 4
    handle = offload(model, limit, DEVICE, host_budget=limit, checkpoint=tmp_path)
    x = batch().to(dtype)
    for _ in range(2):
        same(model["layers"](x), plain["layers"](x))
    assert model["image"].weight.stride() == plain["image"].weight.stride()
    safetensors.torch.save_model(model["layers"], tmp_path / "copy")
    handle.sleep()
    same(model["layers"](x), plain["layers"](x))
    assert handle.stats()["peak_host"] <= limit
    has_swapped(handle)
    handle.remove(DEVICE)
    same(model.state_dict(), plain.state_dict())


def test_a_checkpoint_that_does_not_match_is_refused_by_name(tmp_path):
    save_file(mlp(2).state_dict(), tmp_path / "a.safetensors")
    for model, cause in [
        (mlp(3), "lacks 4.weight, 4.bias"),
        (nn.Sequential(nn.Linear(3, 3)), r"0.weight in the shape \[\d+, \d+\].*\[3, 3\]"),
    ]:
        with pytest.raises(ValueError, match=cause):
            offload(model.to("meta"), device=DEVICE, checkpoint=tmp_path)
        assert all(parameter.is_meta for parameter in model.parameters())


def test_a_mapped_files_other_users_keep_what_they_wrote(tmp_path):
    save_file(mlp().state_dict(), tmp_path / "a")
    state = safetensors.torch.load_file(tmp_path / "a")
    state["0.weight"][WIDTH // 2] = 7
    expected = {name: tensor.clone() for name, tensor in state.items()}
    model = mlp()
    model.load_state_dict(state, assign=True)
    offload(model, 3 * LAYER, DEVICE)
    same(state, expected)
