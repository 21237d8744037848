import os
from pathlib import Path

import msgspec
import pytest


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="torch device for the tests, e.g. cuda")
    parser.addoption("--dtype", choices=["float32", "float64"], help="test this dtype alone")


def pytest_make_parametrize_id(val):
    """Every test process must find the same names, and a compressed file's bytes hold the time."""
    return "bytes" if isinstance(val, bytes) else None


def pytest_generate_tests(metafunc):
    if "dtype" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--dtype")
        metafunc.parametrize("dtype", [chosen] if chosen else ["float32", "float64"], indirect=True)


@pytest.fixture
def dtype(request):
    import torch

    return getattr(torch, request.param)


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def data():
    """The folder of real catalogues and reference posteriors, which the project does not ship."""
    folder = Path(os.environ.get("PYHIER_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no reference data: set PYHIER_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def assert_agrees():
    """Means within 0.1 sd and widths within 8%, each plus two Monte Carlo errors of the reference."""

    def check(posterior, reference):
        assert posterior.trusted, posterior.checks
        if not isinstance(reference, dict):
            reference = {name: msgspec.structs.asdict(p) for name, p in reference.parameters.items()}
        for name, expected in reference.items():
            got, noise = posterior.parameters[name], 2 / expected["ess"] ** 0.5
            assert got.mean == pytest.approx(expected["mean"], abs=(0.1 + noise) * expected["sd"]), name
            assert got.sd == pytest.approx(expected["sd"], rel=0.08 + noise / 2**0.5), name

    return check
