"""One value for each cluster, from the rows of any table that gives it."""

from typing import NamedTuple

import numpy as np

from pyhier.catalog import arrow
from pyhier.catalog.columns import Field
from pyhier.catalog.table import Labels, Problems, RawTable


class Part(NamedTuple):
    """The profile table, the cluster table, or the constants: one row without labels, which serves all."""

    table: RawTable
    labels: Labels | None
    fields: dict[str, Field]
    survey: str | None  # the name of that column


class Gatherer:
    """Collects the values of the clusters `ids`, and records the rows that contradict each other."""

    def __init__(self, parts: list[Part], ids: np.ndarray, problems: Problems) -> None:
        self.parts, self.ids, self.problems = parts, ids, problems
        # For each part, the place in `ids` of each row's cluster, or -1.
        self.clusters = [
            np.arange(len(ids))
            if part.labels is None
            else arrow.find(part.labels.ids, ids)[part.labels.per_row]
            for part in parts
        ]

    def field(self, role: str, only: np.ndarray | None = None) -> Field | None:
        """A value or NaN for each cluster, or for those flagged `only`. None if no part has the role."""
        merged = None
        for part, cluster in zip(self.parts, self.clusters, strict=True):
            if (field := part.fields.get(role)) is not None:
                field = field.take(np.zeros(len(self.ids), int)) if part.labels is None else field
                cluster = cluster if only is None else np.where(only[cluster], cluster, -1)
                field = self._reduce(role, field, cluster, part.table.origin)
                merged = field if merged is None else self._merge(role, merged, field)
        return merged

    def _reduce(self, role: str, field: Field, cluster: np.ndarray, origin: str) -> Field:
        width = field.values.size // len(cluster)  # a table with one row per cluster may repeat it by bin
        cells = Field(field.values.ravel(), field.name, lambda cell: field.where(cell // width))
        cluster = np.repeat(cluster, width)
        given = np.flatnonzero(~np.isnan(cells.values) & (cluster >= 0))
        first = np.full(len(self.ids) + 1, -1)  # the last is for the rows of other clusters
        first[cluster[::-1]] = np.arange(len(cluster))[::-1]
        first[cluster[given[::-1]]] = given[::-1]
        first = first[:-1]
        values = np.append(cells.values, np.nan)[first]
        self.problems.add(
            given[_differ(cells.values[given], values[cluster[given]], 1e-6)],
            lambda cell: (
                f"{cells.cite(cell)} for cluster {self.ids[cluster[cell]]}, "
                f"but {cells.cite(first[cluster[cell]])}"
            ),
            f"A cluster has one {role}",
        )

        def where(row: int) -> str:
            return cells.where(int(first[row])) if first[row] >= 0 else f"{origin}, cluster {self.ids[row]}"

        return Field(values, field.name, where, field.unit, field.stated_unit)

    def _merge(self, role: str, own: Field, other: Field) -> Field:
        advice = f'Remove one, or choose with {role} = "{other.name}" in [catalog.clusters.columns]'
        stated = {own.stated_unit, other.stated_unit} - {""}
        if len(stated) > 1 or (own.unit and own.unit.base) != (other.unit and other.unit.base):
            self.problems.lines.append(f"Both tables have {role}, in different units. {advice}")
            return own
        values = other.values * (other.unit.scale / own.unit.scale if own.unit and other.unit else 1)
        self.problems.add(
            np.flatnonzero(_differ(own.values, values, 1e-3)),
            lambda row: f"{own.cite(row)}, but {other.cite(row)}",
            advice,
        )
        absent = np.isnan(own.values)
        return Field(
            np.where(absent, values, own.values),
            own.name,
            lambda row: (other if absent[row] else own).where(row),
            own.unit or other.unit,
            own.stated_unit or other.stated_unit,
        )


def _differ(a: np.ndarray, b: np.ndarray, tolerance: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.abs(a - b) > tolerance * np.minimum(np.abs(a), np.abs(b))
