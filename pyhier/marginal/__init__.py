"""Z_i: each cluster's likelihood with its own mass and concentration integrated out.

    ln p(data | theta) = sum_i ln Z_i(theta) + closed terms (redshifts, selection),
    Z_i(theta) = Int L_i(x) p(x, observables_i | z_i, theta) dx.

Read the modules in this order:

- `clusters` and `hidden`: the integrand.
- `placement` and `peaks`: where each cluster's posterior lies.
- `direct`: Z_i by quadrature of the lens model. This is the truth, at any population.
- `tables` and `series`: two caches of it. Each knows its range, and hands over to `direct` beyond it.
- `likelihood`: the sum over clusters, each on one of those three integrators, and the `closed_terms`.
- `refinement`: how the error of that sum is measured, and the one loop that reduces it.
- `cluster_posteriors`: each cluster's own mass and concentration.
"""
