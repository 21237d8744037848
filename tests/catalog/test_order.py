"""The order of ids and rows, against Python's own sorting."""

import numpy as np
import pyarrow as pa
import pytest

from pyhier.catalog import arrow, read_catalog
from pyhier.catalog.readers import text

IDS = {
    "serial numbers": [f"c{i}" for i in range(3000)],
    "padded": [f"cluster_{i:09}" for i in range(0, 10**9, 999_983)],
    "long numbers": [f"{i * 7919**3 % 10**16:016}" for i in range(1000)],
    "hexadecimal": [f"{i * 0x9E3779B97F4A7C15:x}" for i in range(1000)],
    "not ASCII": ["α", "aα", "é", "zz", "", "Ω1", "z"],
    "null bytes": ["a", "a\0", "\0a", "a0", "aa", "\0"],
    "long": ["x" * 70 + "b", "x" * 70 + "a", "y"],
    "empty": [""],
}


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
@pytest.mark.parametrize("name", IDS)
def test_rank(name, kind):
    ids = [IDS[name][i] for i in np.random.default_rng(0).integers(len(IDS[name]), size=70_000)]
    distinct, place = arrow.rank(pa.array(["sliced off", *ids], kind)[1:])
    expected = sorted(set(ids), key=lambda each: (len(each.encode()), each.encode()))
    assert distinct.to_pylist() == expected and [expected[i] for i in place] == ids


@pytest.mark.parametrize("ragged", [False, True])
def test_a_long_table_in_any_order(make_columns, refusal, ragged):
    rng, columns = np.random.default_rng(0), make_columns(8000)
    columns["survey"] = np.repeat(rng.choice(["DES", "HSC"], 8000), 5)
    columns["gt"][:: 97 if ragged else 10**9] = np.nan
    rows = np.flatnonzero(rng.random(40_000) > 0.05 * ragged)
    ordered, shuffled = ({name: x[i] for name, x in columns.items()} for i in (rows, rng.permutation(rows)))
    shuffled["cluster_id"] = np.strings.add(rng.choice(["", " "], len(rows)), shuffled["cluster_id"])
    assert read_catalog(shuffled).fingerprint() == read_catalog(ordered).fingerprint()
    shuffled["cluster_id"][35_000] = "c1\t1"
    assert "row 35001, column cluster_id: the id has a control character" in refusal(shuffled)


@pytest.mark.parametrize("gap", [b"  ", b" \n", b"\r ", b"\t", b"\r\n", b" "])
def test_gaps_are_found_in_the_rows_alone(gap):
    assert text._has_gaps(b"  " + b"1" * 2**17 + gap + b"1", 2) == (gap not in (b"\r\n", b" "))
