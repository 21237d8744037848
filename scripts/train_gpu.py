"""Fit a Euclid- or LSST-size catalogue, on a GPU where there is one, with its progress in TensorBoard.

    python scripts/train_gpu.py --preset euclid -n 1000000 --out runs/euclid
    python scripts/train_gpu.py --catalog profiles.parquet --out runs/survey
    tensorboard --logdir runs

A simulated catalogue follows the survey model, configs/PRESET-survey.toml, unless --config gives another.
Run the same command again to finish a fit that was interrupted.
"""

import argparse
import sys
from pathlib import Path

import pyhier
from pyhier.report.terminal import progress_bar, summary_text

CONFIGS = Path(__file__).resolve().parents[1] / "configs"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--catalog", help="a file to fit; without one, a catalogue is simulated")
    parser.add_argument("--preset", default="euclid", choices=["euclid", "lsst"])
    parser.add_argument("-n", type=int, default=1_000_000, help="clusters to simulate")
    parser.add_argument("--config", help="a TOML file of settings")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", required=True, help="the run directory")
    options = parser.parse_args()

    survey_model = None if options.catalog else CONFIGS / f"{options.preset}-survey.toml"
    config = pyhier.load_config(options.config or survey_model, device=options.device)
    mock = None
    if options.catalog is None:
        mock = pyhier.simulate(options.preset, options.n, config=config)
    with progress_bar() as show:
        source = options.catalog if mock is None else mock.catalog
        posterior = pyhier.fit(source, config, out=options.out, resume=True, callback=show)
    print(summary_text(posterior))
    if mock is not None:
        pulls = [
            abs(p.mean - mock.parameters[name]) / p.sd
            for name, p in posterior.parameters.items()
            if name in mock.parameters
        ]
        print(f"The parameter farthest from its true value is {max(pulls):.1f} sd from it.")
    return 0 if posterior.trusted else 3


if __name__ == "__main__":
    try:
        sys.exit(main())
    except pyhier.InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
