"""The catalogue and the settings of a fit, from whatever the user gave."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pyhier.catalog import Catalog, CatalogConfig, read_catalog
from pyhier.config import Config, ConfigLike, load_config
from pyhier.errors import InputError
from pyhier.run import directory, store
from pyhier.specification import ObservableConfig

SAMPLE_NOTE = (
    "No catalogue was given, so this is a fit of the built-in sample: 38 simulated XXL-like clusters."
)
_AT_FIT_TIME = ("min_radius", "max_radius", "accept")
_ALREADY_READ = "but this catalogue is already read"


def _applied_to(catalog: Catalog, wanted: CatalogConfig) -> CatalogConfig:
    """The settings of a catalogue that is already read, with those of ``wanted`` that can still apply."""
    default, changes = CatalogConfig(), {}
    for key in CatalogConfig.__struct_fields__:
        value = getattr(wanted, key)
        if key not in ("path", "observables", "noise") and value not in (
            getattr(default, key),
            getattr(catalog.config, key),
        ):
            if key not in _AT_FIT_TIME:
                raise InputError(f"catalog.{key} is set, {_ALREADY_READ}; give it to read_catalog")
            changes[key] = value
    return replace(catalog.config, **changes)


def reading_settings(config: Config) -> CatalogConfig:
    """The table ``[catalog]``, with the name and noise of each table ``[observables.NAME]``."""
    return config.catalog.with_observables({name: table.noise for name, table in config.observables.items()})


def _check_observables(catalog: Catalog, config: Config) -> None:
    """Refuse a config that asks for other observables than those of a catalogue that is already read."""
    wanted = reading_settings(config).observables
    if absent := [name for name in wanted if name not in catalog.observables]:
        raise InputError(
            f"the config names {absent[0]}, which is not an observable of this catalogue. It is already "
            f'read, so give read_catalog the config file, or {{"observables": ["{absent[0]}"]}}'
        )
    if config.catalog.observables and set(wanted) != set(catalog.observables):
        raise InputError(f"catalog.observables is set, {_ALREADY_READ}; give it to read_catalog")


def _with_one_noise(catalog: Catalog, config: Config) -> tuple[Catalog, Config]:
    """The two, agreed on each observable's noise: that of its table, or else that which it was read with."""
    read_with = catalog.config.noise | config.catalog.noise
    tables, notes = dict(config.observables), []
    for name in filter(read_with.__contains__, catalog.observables):
        table = tables.setdefault(name, ObservableConfig(noise=read_with[name]))
        if table.noise != read_with[name]:
            notes.append(
                f"{name} was read with {read_with[name]} noise, but is fitted with the {table.noise} noise "
                f"of [observables.{name}]."
            )
    noise = {name: table.noise for name, table in tables.items() if table.noise != "lognormal"}
    catalog = dataclasses.replace(
        catalog, config=replace(catalog.config, noise=noise), notes=(*catalog.notes, *notes)
    )
    return catalog, replace(config, observables=tables)


def _is_stored(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).name == store.DRAWS


def open_catalog(source: Any, config: Config) -> tuple[Catalog, Config]:
    """The catalogue as the fit will use it, and settings that will find it again."""
    source, settings = config.catalog.path if source is None else source, reading_settings(config)
    if source is None:
        from pyhier.simulation import simulate

        catalog = read_catalog(simulate("xxl", seed=1).columns, settings)
        catalog = dataclasses.replace(catalog, notes=(SAMPLE_NOTE, *catalog.notes))
    elif _is_stored(source):
        catalog = store.stored_catalog(Path(source))
        settings = replace(config.catalog, path=os.path.abspath(source))
    elif isinstance(source, str | os.PathLike):
        if os.path.exists(stored := Path(source, store.DRAWS)):
            raise InputError(f"{source} is a run. To fit its catalogue again, name {stored}")
        catalog = read_catalog(source, settings)
        settings = catalog.config
    else:  # no file need match an object in memory, so the run's own copy stands for it
        catalog = source if isinstance(source, Catalog) else read_catalog(source, settings)
        settings = CatalogConfig(path=store.DRAWS, accept=(*catalog.config.accept, *settings.accept))
    applied = catalog.config
    if isinstance(source, Catalog) or _is_stored(source):
        _check_observables(catalog, config)
        applied = _applied_to(catalog, config.catalog)
    catalog, config = _with_one_noise(catalog, config)
    settings = replace(settings, noise={})  # a run states it once, in [observables.NAME]
    return catalog.prepared(config.cosmology, applied), replace(config, catalog=settings)


def settings_for(
    catalog: Any, config: ConfigLike, folder: Path | None, resume: bool, changes: dict
) -> Config:
    """The settings of a fit. A resumed run, or a run's own catalogue, starts from those that it stored."""
    if resume and folder is None:
        raise InputError("--resume needs --out, the run to finish")
    if config is None and resume and folder is not None and (folder / store.CONFIG).exists():
        directory.check_free(folder, resume)
        config = store.stored_config(folder)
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
    elif config is None and _is_stored(catalog) and Path(catalog).with_name(store.CONFIG).exists():
        config = store.stored_config(Path(catalog).parent)
    return load_config(config, **changes)
