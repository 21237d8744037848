"""From a model to a posterior: the two Pyro models, SVI, importance sampling, NUTS and the checks.

`engine` is the way in. It calls `integrated` by default, and `sampled` for the paper's joint model.
"""
