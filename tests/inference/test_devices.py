"""Whole fits on a pretend GPU, which computes on the CPU but is as strict as CUDA about mixing devices."""

import os
import subprocess
import sys
from pathlib import Path

import mocks
import numpy as np
import pytest
import torch
from pretend_gpu import GPU, PretendGpu, on_gpu

import pyhier
from pyhier import analysis
from pyhier.analysis.predictive import predictive_check
from pyhier.analysis.shrinkage import shrinkage
from pyhier.inference import device, importance, integrated, laplace, sampled
from pyhier.inference.optimisers import GradientDescent
from pyhier.inference.svi import Schedule
from pyhier.likelihood import shear
from pyhier.marginal import cluster_posteriors, refinement, series
from pyhier.runtime.compiling import Compiled
from pyhier.runtime.devices import take_own_gpu
from pyhier.runtime.processes import ProcessGroup

MOST_GRAPHS = 8  # past this, torch.compile gives up on a function
MOST_WAITS = 10_000  # in a small fit. Each idles the GPU for some 20 microseconds, so all take 0.2 s


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda away: torch.cat([away, torch.ones(3)]), "mixes devices"),
        (lambda away: away * torch.ones(3), "mixes devices"),
        (lambda away: torch.stack([away[0], torch.ones(())]), "mixes devices"),
        (lambda away: torch.addcmul(torch.ones(()), away, away), "mixes devices"),
        (lambda away: away.numpy(), "numpy cannot see"),
        (lambda away: torch.linalg.eigh(away.view(3, 1, 1)), "has a batch"),
        (lambda away: [float(x) for x in away], "too many waits"),
    ],
)
def test_the_pretence_catches_a_planted_fault(fault, message):
    with PretendGpu(most_waits=2):
        away = torch.ones(3, device=GPU).exp()
        assert away.device == GPU and (away.cpu() + torch.ones(3)).device.type == "cpu"
        with pytest.raises(AssertionError, match=message):
            fault(away)


def test_auto_takes_a_gpu_only_for_work_that_repays_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    survey = Path(__file__).parents[2] / "configs" / "euclid-survey.toml"

    def chosen(n, config=None):
        catalog = pyhier.simulate("euclid", n).catalog
        return device.device_for(catalog, pyhier.load_config(config), ProcessGroup()).type

    assert [chosen(38), chosen(5000), chosen(100_000)] == ["cpu", "cpu", "cuda"]
    assert [chosen(5000, survey), chosen(38, {"device": "cuda"})] == ["cuda", "cuda"]


def test_a_gpu_that_gives_other_numbers_is_not_used(monkeypatch):
    class Faulty(PretendGpu):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result.mul_(1.01) if function.__name__ == "exp" and on_gpu(result) else result

    catalog = pyhier.simulate("xxl", 5, source_density=30).catalog
    expected = pyhier.fit(catalog, ess=100, device="cpu")
    monkeypatch.setattr(device, "choose_device", lambda *_: GPU)
    with Faulty():
        posterior = pyhier.fit(catalog, ess=100)
    assert posterior.parameters == expected.parameters and posterior.work["gpus"] == 0
    assert sum("gave other numbers than the CPU" in note for note in posterior.notes) == 1


def test_each_process_takes_its_own_gpu_or_all_refuse(monkeypatch):
    taken = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    for rank in "01":
        monkeypatch.setenv("LOCAL_RANK", rank)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
        take_own_gpu()
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
        with pytest.raises(pyhier.InputError, match="3 processes on this machine need a GPU each"):
            take_own_gpu()
    assert taken == [0, 1]


def test_nuts_runs_on_the_cpu_where_torch_sees_an_accelerator():
    code = """
import torch.utils.backend_registration as backends
backends._setup_privateuseone_for_python_backend()
import pyhier
from pyhier.inference import nuts
nuts._MOST_DRAWS_PER_ESS, nuts._FIRST_BLOCK = 0, 10
options = {"chains": 2, "warmup": 20, "max_tree_depth": 3, "target_accept": 0.8}
fit = pyhier.fit(pyhier.simulate("toy", 5).catalog, method="nuts", ess=100, device="cpu", nuts=options)
assert fit.draws["mu_lnM"].shape == (2, 10)
"""
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"OMP_NUM_THREADS": "2"})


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
    monkeypatch.setattr(device, "choose_device", lambda *_: GPU)
    with PretendGpu(MOST_WAITS):
        posterior = pyhier.fit(catalog, ess=200, **settings)
    assert posterior.work["gpus"] == 1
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
    monkeypatch.setattr(device, "choose_device", lambda *_: GPU)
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


@pytest.mark.parametrize(
    "command",
    [
        lambda fit: analysis.predict_profiles(fit, fit.catalog),
        analysis.single_fits,
        lambda fit: shrinkage(fit, [0.2]),
    ],
    ids=["predict", "single", "shrinkage"],
)
def test_nor_is_one_in_an_analysis(command, small_fit, monkeypatch):
    monkeypatch.setattr(device, "choose_device", lambda *_: GPU)
    with PretendGpu() as gpu:
        command(small_fit)
    assert gpu.waits > 0  # so it did use the GPU


def test_the_predictive_check_stays_on_the_cpu(small_fit, monkeypatch):
    monkeypatch.setattr(
        device, "choose_device", lambda name, _: torch.device("cpu") if name == "cpu" else GPU
    )
    with PretendGpu() as gpu:
        assert predictive_check(small_fit).passed and gpu.waits == 0


@pytest.fixture(scope="module")
def small_fit():
    return pyhier.fit(pyhier.simulate("xxl", 4, source_density=40, mu=(33.8, 1.2, 0.3)).catalog, ess=100)


def test_fits_of_many_shapes_need_fewer_graphs_than_torch_will_compile(monkeypatch):
    graphs = []

    def build(compiled, layouts, like):
        graphs.append(layouts)
        return compiled._function

    monkeypatch.setattr(Compiled, "_build", build)
    monkeypatch.setattr(shear._COMPILED, "_versions", {})
    monkeypatch.setattr(device, "choose_device", lambda *_: GPU)
    for n, bins in (3, 8), (7, 5):
        catalog = pyhier.simulate("xxl", n, bins=bins, source_density=40, mu=(33.8, 1.2, 0.3)).catalog
        with PretendGpu():
            pyhier.fit(catalog, ess=100, compile=True)
    assert 0 < len(graphs) <= MOST_GRAPHS

    # A planted fault: an axis of fixed length makes a graph for each length.
    careless = Compiled(lambda x: (x.exp(),), ".")
    for size in range(2, 11):
        careless(torch.ones(size))
    assert len(careless._versions) > MOST_GRAPHS
