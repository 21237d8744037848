"""Write a mock as OUT/catalog.parquet, with its config.toml and its truth in summary.json."""

import argparse
import json
from pathlib import Path

import pyarrow as pa
import tomli_w
from pyarrow import parquet

from . import MEASUREMENTS, POPULATIONS, measured, population, survey_model, systematics

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("case", help="an effect, all, a population, a measurement, or survey_model")
parser.add_argument("n", type=int)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
options.out.mkdir(parents=True)
if options.case == "survey_model":
    mock = survey_model(options.n, options.seed)
elif options.case in MEASUREMENTS:
    mock = measured(options.case, options.n, options.seed)
elif options.case in POPULATIONS:
    mock = population(options.case, options.n, seed=options.seed)
else:
    mock = systematics([options.case], options.n, seed=options.seed, folder=options.out)
parquet.write_table(pa.table(mock.columns), options.out / "catalog.parquet")
(options.out / "config.toml").write_text(tomli_w.dumps(mock.config))
(options.out / "summary.json").write_text(json.dumps({"parameters": mock.parameters}))
