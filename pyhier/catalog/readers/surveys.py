"""Which survey measured each cluster. The column may be there for another purpose, so nothing is refused."""

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyhier.catalog import arrow, limits
from pyhier.catalog.readers.per_cluster import Gatherer
from pyhier.catalog.table import NO_VALUE, listing
from pyhier.errors import InputError


def assign(
    gatherer: Gatherer, kept: np.ndarray, notes: list[str]
) -> tuple[tuple[str, ...], np.ndarray | None]:
    """The sorted names, and the place among them of each cluster flagged `kept`: NaN for none or several."""
    texts, clusters = [], []
    for part, cluster in zip(gatherer.parts, gatherer.clusters, strict=True):
        if part.survey is None:
            continue
        try:
            text = part.table.text(part.survey)
        except InputError:
            notes.append(
                f"The column {part.survey} was ignored: it does not hold one UTF-8 name in each row."
            )
            continue
        written, code = arrow.rank(text)
        code = np.zeros(len(cluster), int) if part.labels is None else code
        written = part.table.trimmed(written)
        rows = np.flatnonzero((cluster >= 0) & kept[cluster] & _is_name(written)[code])
        texts.append(arrow.take(written, code[rows]))
        clusters.append(cluster[rows])
    if not sum(map(len, texts)):
        return (), None
    encoded = pa.concat_arrays(texts).dictionary_encode()
    if len(encoded.dictionary) > limits.MAX_SURVEYS:
        notes.append(
            f"The survey column was ignored: it has {len(encoded.dictionary):,} names, "
            f"and the limit is {limits.MAX_SURVEYS}."
        )
        return (), None
    spelled = [unicodedata.normalize("NFKC", name) for name in encoded.dictionary.to_pylist()]
    names, place = np.unique(spelled, return_inverse=True)
    folded = [re.sub(r"[\W_]", "", name).casefold() for name in names]
    if alike := [name for name, key in zip(names, folded, strict=True) if folded.count(key) > 1]:
        notes.append(
            f"These differ only in case or punctuation, and count as separate surveys: {listing(alike)}."
        )
    cluster, code = np.concatenate(clusters), place[arrow.to_numpy(encoded.indices, np.int32)]
    index = np.full(len(kept), np.nan)
    index[cluster] = code
    index[cluster[index[cluster] != code]] = np.nan
    return tuple(names.tolist()), index[kept]


def _is_name(text: pa.Array) -> np.ndarray:
    absent = pc.is_in(pc.utf8_lower(text), arrow.from_numpy(np.array(NO_VALUE)))
    garbled = pc.match_substring_regex(text, r"[\x00-\x1f]")
    short = arrow.to_numpy(pc.utf8_length(text), np.int64) <= limits.MAX_ID_LENGTH
    return short & ~arrow.to_numpy(pc.or_(absent, garbled), bool)
