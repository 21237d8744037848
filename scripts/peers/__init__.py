"""The programs that `benchmark.py` times pyhier against. Run one from `scripts/`:

    python -m peers.blackjax_nuts CATALOG --ess 4000 --out DIR

Each fits the paper's model with its default priors and cosmology and exact redshifts, and writes
DIR/summary.json in pyhier's layout. None imports pyhier, but for `kernel_pyhier` and
`profiles_clmm`, which time its lens model. `harness` and `table` measure them and record the results.
`blackjax_survey` alone fits another model: that of a survey, with a selection and systematics.
"""

import os

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

# One device a core, for `pmap`. It has to be set before BlackJAX is imported, which starts JAX.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(CORES))
# Have XLA compile a small loop as one kernel, not dispatch its operations one by one.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=10000000"
)
