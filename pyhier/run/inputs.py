"""The catalogue and the settings of a fit, from whatever the user gave."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pyhier.catalog import Catalog, CatalogConfig, read_catalog
from pyhier.config import Config, ConfigLike, load_config
from pyhier.errors import InputError
from pyhier.run import store

SAMPLE_NOTE = (
    "No catalogue was given, so this is a fit of the built-in sample: 38 simulated XXL-like clusters."
)
_AT_FIT_TIME = ("min_radius", "max_radius", "accept")


def _applied_to(catalog: Catalog, wanted: CatalogConfig) -> CatalogConfig:
    """The settings of a catalogue that is already read, with those of ``wanted`` that can still apply."""
    default, changes = CatalogConfig(), {}
    for key in CatalogConfig.__struct_fields__:
        value = getattr(wanted, key)
        if key != "path" and value not in (getattr(default, key), getattr(catalog.config, key)):
            if key not in _AT_FIT_TIME:
                raise InputError(
                    f"catalog.{key} is set, but this catalogue is already read; give it to read_catalog"
                )
            changes[key] = value
    return replace(catalog.config, **changes)


def _is_stored(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).name == store.DRAWS


def open_catalog(source: Any, config: Config) -> tuple[Catalog, Config]:
    """The catalogue as the fit will use it, and settings that will find it again."""
    source, settings = config.catalog.path if source is None else source, config.catalog
    if source is None:
        from pyhier.simulation import simulate

        catalog = read_catalog(simulate("xxl", seed=1).columns, settings)
        catalog = dataclasses.replace(catalog, notes=(SAMPLE_NOTE, *catalog.notes))
    elif _is_stored(source):
        catalog, settings = (
            store.stored_catalog(Path(source)),
            replace(settings, path=os.path.abspath(source)),
        )
    elif isinstance(source, str | os.PathLike):
        if os.path.exists(stored := Path(source, store.DRAWS)):
            raise InputError(f"{source} is a run. To fit its catalogue again, name {stored}")
        catalog = read_catalog(source, settings)
        settings = catalog.config
    else:  # no file need match an object in memory, so the run's own copy stands for it
        catalog = source if isinstance(source, Catalog) else read_catalog(source, settings)
        settings = CatalogConfig(path=store.DRAWS, accept=(*catalog.config.accept, *settings.accept))
    applied = (
        _applied_to(catalog, config.catalog)
        if isinstance(source, Catalog) or _is_stored(source)
        else catalog.config
    )
    return catalog.prepared(config.cosmology, applied), replace(config, catalog=settings)


def settings_for(
    catalog: Any, config: ConfigLike, folder: Path | None, resume: bool, changes: dict
) -> Config:
    """The settings of a fit. A resumed run, or a run's own catalogue, starts from those that it stored."""
    if resume and folder is None:
        raise InputError("--resume needs --out, the run to finish")
    if config is None and resume and folder is not None and (folder / store.CONFIG).exists():
        config = load_config(folder / store.CONFIG)
        if (
            catalog is None
            and _is_stored(config.catalog.path)
            and not os.path.exists(str(config.catalog.path))
        ):
            raise InputError(
                f"{folder} is a fit of a catalogue in memory; repeat the Python call with resume=True"
            )
    elif config is None and resume and catalog is None:
        raise InputError(
            f"{folder} holds no run to resume; to start one, name a catalogue or leave out --resume"
        )
    elif (
        config is None and _is_stored(catalog) and (beside := Path(catalog).with_name(store.CONFIG)).exists()
    ):
        config = beside
    return load_config(config, **changes)
