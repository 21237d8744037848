"""The largest input that is read. Anything beyond is refused before its memory is taken."""

from pyhier.errors import InputError

MAX_CLUSTERS = 20_000_000
MAX_BINS = 1_000  # in one cluster
MAX_CELLS = 200_000_000  # clusters x bins once padded; x bins again under a covariance
MAX_ID_LENGTH = 200
MAX_SURVEYS = 64
MAX_OBSERVABLES = 12
MAX_FILE_BYTES = 16 * 2**30
MAX_EXPANSION = 200  # of a compressed file; tables of measurements stay under 20
FREE_EXPANSION_BYTES = 64 * 2**20  # any file may expand to this


def check_size(origin: str, clusters: int, bins: int, *, matrices: bool = False) -> None:
    """Refuse a catalogue whose padded arrays would be too large."""
    if clusters > MAX_CLUSTERS:
        raise InputError(f"{origin}: {clusters:,} clusters, and the limit is {MAX_CLUSTERS:,}")
    if bins > MAX_BINS:
        raise InputError(
            f"{origin}: a cluster has {bins:,} bins, and the limit is {MAX_BINS:,}. Check that cluster_id "
            "names the cluster, and that the rows are radial bins and not single galaxies"
        )
    cells = clusters * bins * (bins if matrices else 1)
    if cells > MAX_CELLS:
        raise InputError(
            f"{origin}: {clusters:,} clusters of up to {bins:,} bins need {cells:,} "
            f"{'covariance entries' if matrices else 'cells'}, and the limit is {MAX_CELLS:,}. Use fewer bins"
        )


def expansion_limit(compressed_bytes: int) -> int:
    """The most bytes that a compressed file of this size may hold."""
    return min(MAX_FILE_BYTES, max(FREE_EXPANSION_BYTES, MAX_EXPANSION * compressed_bytes))


def check_expansion(origin: str, compressed_bytes: int, expanded_bytes: int) -> None:
    limit = expansion_limit(compressed_bytes)
    if expanded_bytes > limit:
        raise InputError(
            f"{origin} expands to more than {limit // 2**20:,} MiB, the limit for a file of its size. "
            "If it is a real catalogue, save it without compression"
        )
