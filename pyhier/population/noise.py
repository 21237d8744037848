"""Measurements of an observable that are not Gaussian in its logarithm.

For a true value O, which includes any known depth, a measurement y with an error sigma is

    lognormal   ln y ~ N(ln O, sigma / y)
    normal      y ~ N(O, sigma)
    poisson     y ~ N(k, sigma), for a count k ~ Poisson(O)
    sz          y ~ N(sqrt(O^2 + 3), sigma), if O > 2. A fainter halo is never detected.

A limit says only that y lay beyond it. Every function takes ln O, and its arguments broadcast.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.special import log_ndtr

from pyhier.specification import ObservableConfig

if TYPE_CHECKING:
    from pyhier.catalog import Catalog

_SZ_BIAS, _LN_SZ_FLOOR = 3.0, math.log(2.0)
_REACH = 7.0  # sd of the noise, beyond which a likelihood counts as zero
_EXACT = 1e-4  # the relative error that stands for an exact value
MOST_POISSON_ERROR = 100.0  # counts; the sum over k has up to ten times as many terms


def _expected(noise: str, ln_true: Tensor) -> Tensor:
    true = ln_true.clamp(-300, 300).exp()
    return (true**2 + _SZ_BIAS).sqrt() if noise == "sz" else true


def _counts_near(y: Tensor, sigma: Tensor) -> tuple[list[Tensor], Tensor]:
    """Counts k that cover y +- 5 sigma, and their spacing, which resolves both the noise and the Poisson."""
    first, last = (y - 5 * sigma).floor().clamp(min=0), (y + 5 * sigma).ceil().clamp(min=0)
    spacing = (torch.minimum(sigma, first.sqrt()) / 1.5).floor().clamp(min=1)
    steps = int(((last - first) / spacing).max()) + 2
    return [first + spacing * step for step in range(steps)], spacing


def _is_exact(y: Tensor, sigma: Tensor) -> Tensor:
    return sigma < 2 * _EXACT * y.abs().clamp(min=1)


def _log_poisson(count: Tensor, ln_true: Tensor) -> Tensor:
    return count * ln_true - ln_true.clamp(max=40).exp() - (count + 1).lgamma()


def log_density(noise: str, y: Tensor, sigma: Tensor, ln_true: Tensor) -> Tensor:
    """ln p(y | O), up to a term in y and sigma alone."""
    if noise != "poisson":
        return ((y - _expected(noise, ln_true)) / sigma) ** 2 / -2
    exact = _is_exact(y, sigma)
    total = _log_poisson(y, ln_true).where(exact, -1e30)
    for count in () if exact.all() else _counts_near(y, sigma)[0]:
        term = _log_poisson(count, ln_true) - ((y - count) / sigma).where(~exact, 1e20) ** 2 / 2
        total = torch.logaddexp(total, term)
    return total


def log_beyond(noise: str, limit: Tensor, sigma: Tensor, ln_true: Tensor, side: Tensor) -> Tensor:
    """ln P(y > limit | O) where ``side`` is 1, and ln P(y < limit | O) where it is -1."""
    if noise == "lognormal":
        return log_ndtr(side * (ln_true - limit.log()) * (limit / sigma))
    if noise != "poisson":
        return log_ndtr(side * (_expected(noise, ln_true) - limit) / sigma)
    # P(y > limit) = sum_k P(count >= k) P(the noise lets k pass, but not the k before). An exact count
    # that equals the limit passes.
    limit = limit.where(~_is_exact(limit, sigma), limit.ceil() - 0.5)
    counts, spacing = _counts_near(limit, sigma)
    true, total, passed = ln_true.clamp(-300, 300).exp(), ln_true.new_zeros(()), limit.new_zeros(())
    for count in counts:
        passes = torch.special.ndtr((count - limit) / sigma)
        least = (count - (spacing - 1) / 2).clamp(min=1e-9)
        tails = torch.special.gammainc(least, true), torch.special.gammaincc(least, true)
        total, passed = total + (passes - passed) * torch.where(side > 0, *tails), passes
    return (total + (1 - passed) * (side < 0)).clamp(min=1e-300).log()


def ln_true_range(noise: str, y: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """The ends of the range of ln O that could have been measured as y."""
    if noise == "lognormal":
        return y.log() - _REACH * sigma / y, y.log() + _REACH * sigma / y
    low, high = y - _REACH * sigma, y.clamp(min=0) + _REACH * sigma
    if noise == "poisson":  # the square root of a count has an sd of 1/2
        low = (low.clamp(min=0).sqrt() - _REACH / 2).clamp(min=0) ** 2
        high = (high.sqrt() + _REACH / 2 + 1) ** 2
    if noise == "sz":
        low, high = ((end.clamp(min=0) ** 2 - _SZ_BIAS).clamp(min=0).sqrt() for end in (low, high))
        return low.log().clamp(min=_LN_SZ_FLOOR), high.log().clamp(min=_LN_SZ_FLOOR + 1)
    return low.clamp(min=0).log(), high.log()


def with_least_error(y: Tensor, sigma: Tensor) -> Tensor:
    """The error, with a small one in place of none."""
    return torch.maximum(sigma, _EXACT * y.abs()).where((sigma > 0) | (y != 0), _EXACT)


def stand_in(noise: str, y: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """The centre and precision of a Gaussian in ln O that is like a precise measurement's likelihood.

    A faint one's likelihood levels off towards O = 0, and gets almost no precision.
    """
    if noise == "lognormal":
        return y.log(), (y / sigma) ** 2
    true = (y**2 - _SZ_BIAS).clamp(min=0).sqrt() * (y > 0) if noise == "sz" else y.clamp(min=0)
    slope = true**2 / y.abs().clamp(min=1e-300) if noise == "sz" else true  # of y, against ln O
    precision = slope**2 / (sigma**2 + (true if noise == "poisson" else 0))
    return true.log().nan_to_num(0, 0, 0), (precision**2 / (precision + 6)).nan_to_num(0)


class Measured(NamedTuple):
    """One observable of n clusters, such as "lnL", whose likelihood is a Gaussian in ln O times a remainder.

    The tensors are (n,), in float64.
    """

    name: str
    noise: str
    has_limits: bool
    y: Tensor  # the value, or the limit
    sigma: Tensor
    side: Tensor  # 0 for a value, 1 for a lower limit and -1 for an upper one; NaN if there is neither
    ln_depth: Tensor
    centre: Tensor  # of the Gaussian, in the population's ln O, which lacks the depth
    precision: Tensor

    @classmethod
    def of(
        cls, catalog: "Catalog", name: str, config: ObservableConfig, device: torch.device | str
    ) -> "Measured":
        value, error, upper, lower, depth = (
            torch.tensor(catalog.column(field, name), device=device)
            for field in ("measured", "measured_err", "upper", "lower", "depth")
        )
        y, side = torch.ones_like(value), torch.full_like(value, torch.nan)
        for column, sign in ((upper, -1.0), (lower, 1.0), (value, 0.0)):
            y, side = y.where(column.isnan(), column), side.where(column.isnan(), sign)
        sigma, ln_depth = with_least_error(y, error.nan_to_num(1.0)), depth.nan_to_num(1.0).log()
        centre, precision = stand_in(config.noise, y, sigma)
        fields = y, sigma, side, ln_depth, centre - ln_depth, precision * (side == 0)
        return cls(f"ln{name}", config.noise, config.limits, *fields)

    def select(self, index: Tensor | slice) -> "Measured":
        return Measured(self.name, self.noise, self.has_limits, *(field[..., index] for field in self[3:]))

    def log_remainder(self, ln_observable: Tensor) -> Tensor:
        h = ln_observable.double()
        value = h.new_zeros(())
        if self.noise != "lognormal":
            value = log_density(self.noise, self.y, self.sigma, h + self.ln_depth)
            value = value + self.precision * (h - self.centre) ** 2 / 2
        value = value.where(self.side == 0, 0.0)
        if self.has_limits:
            beyond = log_beyond(self.noise, self.y, self.sigma, h + self.ln_depth, self.side.nan_to_num(1))
            if self.noise == "sz":  # a halo that is never detected is below any limit
                beyond = beyond.where((self.side > 0) | (h + self.ln_depth > _LN_SZ_FLOOR), 0.0)
            value = beyond.where(self.side.abs() == 1, value)
        return value.to(ln_observable.dtype).expand_as(ln_observable)

    def support(self) -> tuple[Tensor, Tensor] | None:
        """Edges that the remainder has: those of a limit, and that of a signal too faint to detect."""
        if self.noise != "sz" and not self.has_limits:
            return None
        low, high = ln_true_range(self.noise, self.y, self.sigma)
        floor = _LN_SZ_FLOOR if self.noise == "sz" else -math.inf
        low = low.where(self.side == 1, floor).where(self.side >= 0, -math.inf)
        return low - self.ln_depth, high.where(self.side == -1, math.inf) - self.ln_depth
