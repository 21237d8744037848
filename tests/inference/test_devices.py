"""Whole fits on a pretend GPU, which computes on the CPU but is as strict as CUDA about mixing devices."""

import mocks
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import pyhier
from pyhier.inference import importance, integrated, laplace, resolve, sampled
from pyhier.inference.optimisers import GradientDescent
from pyhier.inference.svi import Schedule
from pyhier.marginal import cluster_posteriors, refinement, series

GPU = torch.device("cuda", 63)  # no real tensor is here, so the caches of constants keep these apart


def tree_leaves(tree):
    """As in torch's pytree, which would take most of these tests' time."""
    if isinstance(tree, dict | list | tuple):
        return [
            leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in tree_leaves(part)
        ]
    return [tree]


def on_gpu(value):
    return getattr(value, "on_gpu", False)


def placed(value, there):
    if isinstance(value, torch.Tensor):
        value.on_gpu = there
    return value


class PretendGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, leaves = function.__name__, tree_leaves((args, kwargs or {}))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        there = any(map(on_gpu, tensors))
        if name == "__get__" and function.__self__.__name__ == "device" and there:
            return GPU
        if name == "device":
            return function(*args, **(kwargs or {}))
        assert not (there and name in ("numpy", "__array__")), "numpy cannot see a tensor on the GPU"
        targets = [
            leaf
            for leaf in leaves
            if isinstance(leaf, torch.device) or (isinstance(leaf, str) and leaf[:3] in ("cpu", "cud"))
        ]
        kwargs = kwargs or {}
        if targets:
            args = ["cpu" if any(value is t for t in targets) else value for value in args]
            kwargs = kwargs | ({"device": "cpu"} if "device" in kwargs else {})
        if name == "grad":
            gradients = function(*args, **kwargs)
            return tuple(placed(g, on_gpu(x)) for g, x in zip(gradients, tree_leaves(args[1]), strict=True))
        if name == "to" and len(tensors) == 2:  # to the dtype and device of another tensor
            moved = function(*args, **kwargs)
            return placed(moved.view_as(moved), on_gpu(tensors[1]))
        if targets or name == "cpu":
            moved = function(*args, **kwargs)
            return placed(moved.view_as(moved), bool(targets) and str(targets[0]) != "cpu")
        # CUDA lets scalars and indices stay on the CPU.
        stray = [
            t
            for t in tensors
            if not on_gpu(t)
            and t.ndim
            and not (name.endswith("etitem__") and t is not args[0] and not t.is_floating_point())
        ]
        assert not (there and stray), f"{name} mixes devices"
        result = function(*args, **kwargs)
        for leaf in tree_leaves(result):
            placed(leaf, there)
        return result


def test_the_pretence_is_strict():
    with PretendGpu():
        away = torch.ones(3, device=GPU).exp()
        assert away.device == GPU and (away.cpu() + torch.ones(3)).device.type == "cpu"
        with pytest.raises(AssertionError, match="mixes devices"):
            torch.cat([away, torch.ones(3)])


@pytest.mark.parametrize(
    ("n", "changes", "settings"),
    [
        (130, {"tau": (1.0, 0.8, 0.085), "source_density": 30}, {}),
        (6, {"z_lens_err": 0.02, "mu": (34.5, 1.6, 0.35), "radius_mpc": (0.08, 2.0)}, {}),
        (4, {"mu": (34.5, 1.3, 0.3)}, {"latents": "sampled"}),
    ],
)
def test_no_tensor_is_on_the_wrong_device(n, changes, settings, monkeypatch):
    catalog = pyhier.simulate("euclid", n, **changes).catalog
    monkeypatch.setattr(sampled, "_SCHEDULE", sampled._SCHEDULE._replace(most_steps=20))
    expected = pyhier.fit(catalog, ess=200, device="cpu", **settings)
    monkeypatch.setattr(resolve, "choose_device", lambda _: GPU)
    with PretendGpu():
        posterior = pyhier.fit(catalog, ess=200, **settings)
    assert posterior.parameters["mu_lnM"].mean == pytest.approx(expected.parameters["mu_lnM"].mean, abs=0.02)


@pytest.mark.parametrize(("case", "n"), [("mixture", 12), ("mass_function", 4)])
def test_nor_is_one_with_effects_and_other_populations(case, n, monkeypatch):
    """Up to the first draws, as the pretence is slow."""
    mock, free = mocks.population(case, n), {"mean": 0.2, "sd": 0.02}
    columns = mock.columns | {"survey": np.where(mock.columns["z_lens"] > 0.5, "A", "B")}
    effects = {"calibration": {"shear_bias": free}, "miscentring": {"fraction": 0.2, "scale_mpc": 0.2}}
    effects |= {"lensing_mass": {"scatter": free}} if case == "mixture" else {}
    settings = {
        "effects": effects,
        "model": {"also_report": ["vir"]},
        "population": {"concentration": "duffy08"},
    }
    monkeypatch.setattr(resolve, "choose_device", lambda _: GPU)
    monkeypatch.setattr(integrated, "PILOT", 60)
    monkeypatch.setattr(importance.ImportanceSampler, "draw_more", lambda *_: False)
    monkeypatch.setattr(integrated, "_MOST_FLOWS", 0)
    monkeypatch.setattr(integrated, "Schedule", lambda *_, **__: Schedule(GradientDescent, 4, 0.1, 1, 1, 1))
    monkeypatch.setattr(integrated, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(refinement, "MOST_STEPS", 1)
    monkeypatch.setattr(series, "worthwhile", lambda *_: n >= 10)
    monkeypatch.setattr(laplace, "_MOST_ROUNDS", 2)
    monkeypatch.setattr(cluster_posteriors, "_WORK", 1)
    with PretendGpu():
        posterior = pyhier.fit(columns, mock.config, **settings)
    assert np.isfinite(posterior.clusters["Mvir_q50"]).all()
