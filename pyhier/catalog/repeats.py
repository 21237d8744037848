"""Clusters that are in a catalogue twice, or that are no clusters at all."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow.compute as pc

from pyhier.catalog import arrow
from pyhier.catalog.table import listing

if TYPE_CHECKING:
    from pyhier.catalog.catalog import Catalog

Findings = Iterator[tuple[str, str]]  # the name of a check, and what it found


def repeated_profiles(catalog: "Catalog") -> Findings:
    """Find the same measurements under two ids, which would count twice and shrink every error bar."""
    if catalog.signal.shape[1] < 3:
        return
    head = catalog.signal[:, :3]
    key = head[:, 0] + np.pi * head[:, 1] + np.e * head[:, 2]
    ordered = np.sort(key)
    rows = np.flatnonzero(np.isin(key, ordered[1:][ordered[1:] == ordered[:-1]]))
    # In a large, coarsely rounded catalogue three values can match by chance, so compare everything.
    content = np.nan_to_num(np.c_[catalog.signal[rows], catalog.error[rows], catalog.z_lens[rows]])
    _, group, size = np.unique(content, axis=0, return_inverse=True, return_counts=True)
    if (size > 1).any():
        twins = catalog.ids[rows[group.ravel() == np.argmax(size > 1)]]
        found = (
            f"{int((size - 1).sum()):,} cluster(s) repeat another's measurements under a new id, such as "
            f"{listing(twins, 3)}. Keep one copy of each"
        )
        yield "repeats", found


def stray_ids(catalog: "Catalog") -> Findings:
    """Find an id that is typed in two ways, and a row of totals. Each would be fitted as another cluster."""
    short = np.isnan(catalog.radius[:, -1])
    rows = np.flatnonzero(short | (len(catalog) < 10_000))
    if not len(rows):
        return
    ids = arrow.from_numpy(catalog.ids[rows])
    folded = pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(ids, "NFKC")), r"[\pZ\pC_]", "")
    group = arrow.to_numpy(folded.dictionary_encode().indices, np.int64)
    order = np.lexsort((catalog.z_lens[rows], group))
    twins = np.flatnonzero((np.diff(group[order]) == 0) & (np.diff(catalog.z_lens[rows][order]) == 0))
    if len(twins):
        first, second = catalog.ids[rows[order[twins[0] : twins[0] + 2]]].tolist()
        found = f"the ids {first!a} and {second!a} differ only in case or spacing, and share a redshift"
        yield "repeats", f"{found}. Spell a cluster's id in one way"
    totals = arrow.to_numpy(
        pc.match_substring_regex(folded, "^(grand|sub)?(total|sum|mean|average):?$"), bool
    )
    if (totals & short[rows]).any():
        yield "repeats", f"{catalog.ids[rows[totals][0]]} looks like a summary of the other rows. Remove it"
