import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from astropy.cosmology import FlatLambdaCDM

import pyhier
from pyhier.inference.resolve import prepare_clusters
from pyhier.lensing import nfw
from pyhier.likelihood import shear
from pyhier.likelihood.forward import Haloes
from pyhier.runtime import chunks, compiling
from pyhier.runtime.processes import ProcessGroup

ASTROPY = FlatLambdaCDM(H0=70, Om0=0.28)


def clusters_of(columns, dtype=torch.float64, device="cpu", compiled=False):
    catalog = pyhier.read_catalog(columns, {"accept": ["errors", "radius"]})
    config = pyhier.load_config(dtype=str(dtype).removeprefix("torch."), device=device, compile=compiled)
    return prepare_clusters(catalog, config, True, ProcessGroup())


def build(columns, **options):
    return clusters_of(columns, **options).shear


def points(count, nodes, dtype=torch.float64, device="cpu"):
    """ln M and ln c, each (nodes, count)."""
    values = np.random.default_rng(0).normal([[[33]], [[1]]], 0.5, (2, nodes, count))
    return list(torch.tensor(values, dtype=dtype, device=device))


def one_cluster(**changes):
    columns = {
        "cluster_id": "a",
        "z_lens": 0.3,
        "gt": [0.08, 0.05, 0.02],
        "gt_err": [0.02, 0.01, 0.01],
    } | changes
    return dict(zip(columns, np.broadcast_arrays(*columns.values()), strict=True))


@pytest.mark.parametrize("lengths", [(3, 5, 8), (4, 300, 8, 3, 20)])
def test_ragged_clusters_equal_single_ones_in_value_and_gradient(lengths, dtype, device):
    count, longest = len(lengths), max(lengths)
    columns = pyhier.simulate("xxl", count, seed=0, bins=longest).columns
    cluster, place = np.divmod(np.arange(count * longest), longest)
    keep = place < np.repeat(lengths, longest)

    def evaluate(rows, x):
        x = [part.clone().requires_grad_() for part in x]
        likelihood = build({k: v[rows] for k, v in columns.items()}, dtype=dtype, device=device)
        value = likelihood.log_prob(Haloes.of(*x))[0]
        return torch.stack([value.detach(), *torch.autograd.grad(value.sum(), x)])

    x = points(count, 4, dtype, device)
    singles = [evaluate(keep & (cluster == i), [part[:, i : i + 1] for part in x]) for i in range(count)]
    torch.testing.assert_close(evaluate(keep, x), torch.cat(singles, -1), rtol=1e-4, atol=1e-4)


def test_one_long_profile_pads_no_other():
    columns = pyhier.simulate("xxl", 20, bins=300).columns
    keep = (np.arange(6000) < 300) | (np.arange(6000) % 300 < 8)
    catalogue = build({name: values[keep] for name, values in columns.items()}).catalogue
    assert (len(catalogue.bins.flat.shear), catalogue.widths) == (keep.sum(), (8, 300))


@pytest.mark.parametrize("z_lens_err", [0.0, 0.05])
def test_value_and_gradient_are_finite_everywhere(z_lens_err, dtype, device):
    columns = one_cluster(radius_mpc=[0.02, 0.3, 5.0], z_source=[1.0, 1.0, 0.2], z_lens_err=z_lens_err)
    clusters = clusters_of(columns, dtype=dtype, device=device)
    axes = [np.r_[-1e3, np.linspace(0, 60, 601), 1e3], np.r_[-1e3, np.linspace(-12, 12, 49), 1e3]]
    axes += [[-5.0, 0.0, 0.26, 0.7, 30.0]] * bool(z_lens_err)
    x = [
        torch.tensor(a.reshape(-1, 1), dtype=dtype, device=device, requires_grad=True)
        for a in np.meshgrid(*axes)
    ]
    value = clusters.log_factor(Haloes.of(*x)[: len(x)])
    assert all(part.isfinite().all() for part in (value, *torch.autograd.grad(value.sum(), x)))


@pytest.mark.parametrize("unit", ["mpc", "arcmin"])
def test_the_geometry_follows_an_uncertain_redshift(unit):
    radius, z = np.array([0.4, 1.0, 2.5]), 0.37
    columns = one_cluster(**{f"radius_{unit}": radius}, z_source=1.1, z_lens_err=0.05)
    lens, source = ASTROPY.angular_diameter_distance([z, 1.1]).value
    beta = 1 - lens * (1 + z) / (source * 2.1)
    proper = radius * (lens * np.pi / 10800 if unit == "arcmin" else 1)
    density = ASTROPY.critical_density(z).to_value("Msun/Mpc3")
    halo = [torch.tensor(value, dtype=torch.float64) for value in (proper, 3e14, 4.0, density)]
    model = nfw.nfw_shear(*halo, 1.6629165e18 / (lens * beta))[2].numpy()
    expected = -(np.sum(((model - columns["gt"]) / columns["gt_err"]) ** 2) + (0.07 / 0.05) ** 2) / 2
    x, clusters = (
        Haloes.of(*torch.tensor([[3e14], [4.0], [1 + z]], dtype=torch.float64).log()),
        clusters_of(columns),
    )
    measured = clusters.measurements
    gaussian = -(((x.ln1pz - measured.ln1pz) / measured.ln1pz_error) ** 2) / 2  # the population takes it in
    assert float(clusters.log_factor(x) + gaussian) == pytest.approx(expected, rel=1e-5)


def test_moments_of_beta_enter_the_reduced_shear():
    columns = one_cluster(radius_mpc=[0.2, 0.5, 1.0], beta=0.320626, beta2=0.641252**2 / 2)
    x = Haloes.of(*torch.tensor([[3e14], [4.0]], dtype=torch.float64).log())
    # Half of the sources are in front of the reference cluster, and the others are at z = 1.
    np.testing.assert_allclose(
        build(columns).predict(x).ravel(), np.array([0.084371, 0.045568, 0.023613]) / 2, rtol=1e-4
    )


@pytest.mark.skipif(not compiling.can_compile(torch.device("cpu")), reason="no C++ compiler")
def test_compiled_kernel_equals_the_eager_one_at_any_size(device):
    for count, bins, nodes in (50, 8, 81), (3, 5, 2), (7, 17, 7):
        columns = pyhier.simulate("xxl", count, bins=bins).columns
        fused, eager = (
            build(columns, dtype=torch.float32, device=device, compiled=flag) for flag in (True, False)
        )
        x = Haloes.of(*points(count, nodes, torch.float32, device))
        assert fused.compiled
        torch.testing.assert_close(fused.log_prob(x), eager.log_prob(x), rtol=1e-4, atol=1e-4)
    assert not compiling.failures


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_it_runs_eagerly(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    likelihood = build(pyhier.simulate("xxl", 4).columns, compiled=True)
    assert not likelihood.compiled
    assert likelihood.log_prob(Haloes.of(*points(4, 3))).isfinite().all()


def test_a_compiler_that_fails_gives_eager_results_and_a_note(tmp_path):
    """In a process of its own, as torch reads CXX only once."""
    compiler = tmp_path / "g++"
    compiler.write_text('#!/bin/sh\n[ "$1" = --version ] && echo "g++ (GCC) 8.5.0" && exit 0\nexit 1\n')
    compiler.chmod(0o755)
    code = """
import torch
from pyhier.runtime import compiling

assert compiling.can_compile(torch.device("cpu"))
function = compiling.Compiled(lambda x: (x.exp(),), "n")
for x in torch.rand(5), torch.rand(9):
    assert torch.equal(function(x)[0], x.exp())
assert len(compiling.failures) == 1, compiling.failures
"""
    environment = os.environ | {"CXX": str(compiler), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr


def test_the_kernel_traces_as_one_graph():
    likelihood, graphs = build(pyhier.simulate("xxl", 4).columns), []

    def count(graph, _):
        graphs.append(graph)
        return graph

    traced = torch.compile(shear._centred_nfw, backend=count, fullgraph=True, dynamic=True)
    expansion = nfw.expansion(likelihood.dtype, likelihood.device)
    for nodes in (5, 11):
        x = Haloes.of(*(part[None] for part in points(4, nodes)))
        value = traced(expansion, *x[:2], *likelihood._lens(x), *likelihood.bins()[:6])
        torch.testing.assert_close(value[0][0], likelihood.log_prob(x))
    assert len(graphs) == 1


def test_chunks_shrink_when_memory_runs_out():
    def work(rows):
        if rows.stop - rows.start > 7:
            raise torch.OutOfMemoryError
        return torch.arange(100)[rows]

    assert chunks.in_chunks(work, 100, 1, torch.device("cpu")).tolist() == list(range(100))
