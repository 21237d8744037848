"""L_i: the likelihood of one cluster's shear profile, given its halo and the nuisance parameters.

`forward` has the equations, `effects` the systematics that modify them, and `shear` puts both to work.
Clusters are on the last axis of every tensor, so that each operation runs along them.
"""
