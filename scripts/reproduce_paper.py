"""Reproduce Lieu et al. 2017: its tables as Markdown, and its figures as PDF.

git clone https://github.com/farr/HierarchicalLensing
python scripts/reproduce_paper.py HierarchicalLensing/XXL --out runs/paper
"""

import argparse
import sys
from pathlib import Path

from paper import simulations, xxl
from paper.output import Output

import pyhier

CONFIG = Path(__file__).parents[1] / "configs" / "published-xxl.toml"
PARTS = ("xxl", "toy", "snapshot")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "data", type=Path, nargs="?", help="the authors' folder XXL, or the one that holds it"
    )
    parser.add_argument("--toy", type=Path, help="the authors' toy clusters as a catalogue, for Table 1")
    parser.add_argument("--out", type=Path, default=Path("runs/paper"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--ess", type=int, default=10_000, help="of the fits to the authors' data")
    parser.add_argument("--repeats", type=int, default=4, help="mocks for each case of the toy study")
    options = parser.parse_args(arguments)
    if "xxl" in options.parts and options.data is None:
        parser.error("give the authors' folder XXL, or choose --parts toy snapshot")
    if options.repeats < 2:
        parser.error("--repeats must be at least 2")
    output = Output(options.out)
    try:
        if "xxl" in options.parts:
            folder = options.data / "XXL" if (options.data / "XXL").is_dir() else options.data
            xxl.reproduce(output.checked(pyhier.fit(folder, CONFIG, ess=options.ess)), output)
        if options.toy:
            xxl.prior_table(output.checked(pyhier.fit(options.toy, ess=options.ess)), "toy", output)
        if "toy" in options.parts:
            simulations.toy_study(options.repeats, output)
        if "snapshot" in options.parts:
            simulations.snapshot(output)
    except pyhier.InputError as error:
        parser.error(str(error))
    return output.close()


if __name__ == "__main__":
    sys.exit(main())
