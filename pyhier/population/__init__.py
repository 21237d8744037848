"""p(x | theta): the distribution of the clusters' latent variables, its parameters and their priors.

`population` turns parameters into `draws`, which are mixtures of `gaussian`s. `measurements` conditions
those on each cluster's redshift and observables, and `selection` normalises them.
"""
