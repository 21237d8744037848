"""Every setting of a fit, as a TOML file or keyword arguments. Nothing here needs torch."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from pyhier.catalog import CatalogConfig
from pyhier.config_files import EXTENDS, extended, merged, read_settings
from pyhier.errors import InputError
from pyhier.lensing.cosmology import Cosmology
from pyhier.simulation.presets import survey
from pyhier.specification import Specification, Table


class NutsConfig(Table, frozen=True, kw_only=True):
    chains: Annotated[int, Meta(ge=2, le=256)] = 4
    warmup: Annotated[int, Meta(ge=20, le=100_000)] | Literal["auto"] = "auto"
    target_accept: Annotated[float, Meta(ge=0.3, lt=1)] | Literal["auto"] = "auto"
    max_tree_depth: Annotated[int, Meta(ge=1, le=15)] = 10


class QuadratureConfig(Table, frozen=True, kw_only=True):
    tolerance: Annotated[float, Meta(ge=1e-4, le=0.1)] = 0.1  # in posterior sd; it can only be tightened


class Config(Specification, frozen=True, kw_only=True):
    """The settings of a fit. `docs/reference.md` describes each."""

    method: Literal["svi", "nuts"] = "svi"
    latents: Literal["integrated", "sampled"] = "integrated"
    ess: Annotated[int, Meta(ge=100, le=10_000_000)] = 2000
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    device: Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    dtype: Literal["auto", "float32", "float64"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    catalog: CatalogConfig = CatalogConfig()
    quadrature: QuadratureConfig = QuadratureConfig()
    nuts: NutsConfig = NutsConfig()
    simulate: dict[str, Any] | None = None  # for `pyhier simulate`: a preset, and changes to it

    def __post_init__(self) -> None:
        survey(**(self.simulate or {}))

    def to_dict(self) -> dict[str, Any]:
        return _without_none(msgspec.to_builtins(self))

    def to_toml(self) -> str:
        import tomli_w

        return tomli_w.dumps(self.to_dict())


ConfigLike = Config | Mapping[str, Any] | str | os.PathLike | None


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return value


def _plain(value: Any) -> Any:
    """What msgspec cannot encode by itself: paths, numpy scalars and astropy cosmologies."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "Om0"):
        return Cosmology.from_astropy(value)
    raise InputError(f"a setting cannot be a {type(value).__name__}")


def _explain(error: msgspec.ValidationError, settings: Mapping[str, Any]) -> str:
    problem, _, location = str(error).partition(" - at `$.")
    path = [key for key in location.rstrip("`").split(".") if key]
    defaults, value = msgspec.to_builtins(Config()), settings
    for key in path:
        defaults = defaults.get(key) if isinstance(defaults, dict) else None
        value = value.get(key, value) if isinstance(value, Mapping) else value
    if unknown := re.fullmatch("Object contains unknown field `(.*)`", problem, re.DOTALL):
        known = list(defaults or ()) + [EXTENDS] * (not path)
        close = difflib.get_close_matches(unknown[1], known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"
        return f"unknown key {'.'.join([*path, unknown[1]])}" + (f"; {hint}" if known else "")
    shown = "" if isinstance(value, Mapping) else f" = {value!r}"
    problem = problem[0].lower() + problem[1:].replace("`", "")
    return f"{'.'.join(path)}{shown}: {problem}" if path else problem


def _validated(settings: Mapping[str, Any], origin: str) -> Config:
    plain = extended(msgspec.to_builtins(dict(settings), enc_hook=_plain))
    try:
        return msgspec.convert(plain, Config)
    except msgspec.ValidationError as error:
        raise InputError(f"{origin}{_explain(error, plain)}") from None


def load_config(source: ConfigLike = None, **changes: Any) -> Config:
    """Settings from a TOML file, a mapping or a `Config`, with ``changes`` laid over them.

    Tables merge key by key, so ``nuts={"chains": 8}`` leaves the other NUTS settings as they were. In the
    same way a config is laid over the file, or the list of files, that its key ``extends`` names.
    """
    if isinstance(source, str | os.PathLike):
        settings, origin = read_settings(Path(source))
        config = _validated(settings, f"{origin}: ")
    else:
        config = _validated(source.to_dict() if isinstance(source, Config) else source or {}, "")
    return _validated(merged(config.to_dict(), changes), "") if changes else config
