"""Remake the reference posteriors in tests/mocks/references/, by brute force and without pyhier.

The catalogues are not stored: `mocks.samples` makes each again from its seed. Each takes about half a minute.

    python scripts/make_references.py [NAME...] [--ess 40000]
"""

import argparse
import json
import sys

from mocks import oracle, samples


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=samples.REFERENCES, help=", ".join(samples.REFERENCES))
    parser.add_argument("--ess", type=int, default=40_000)
    options = parser.parse_args()
    for name in options.names:
        mock = samples.REFERENCES[name]()
        result = oracle.posterior(oracle.Profiles(mock.columns), mock.config.get("priors"), ess=options.ess)
        if not result["trusted"]:
            sys.exit(f"{name}: the weights did not reach an effective sample size of {options.ess}")
        for parameter in result["parameters"].values():
            parameter |= {key: round(parameter[key], 6) for key in ("mean", "sd")}
        result["fingerprint"] = round(samples.fingerprint(mock), 6)
        (samples.REFERENCE_FOLDER / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
        print(f"{name}: {result['method']}")


if __name__ == "__main__":
    main()
