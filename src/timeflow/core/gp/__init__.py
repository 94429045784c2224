"""DeLorean (Reid and Wernisch 2016): Gaussian-process profiles over latent pseudotimes.

Genes are reduced to `features` with independent noise, and time is read on a `clock`. A cell's place is a
node: a bin of a fine `grid` on a lineage of a `tree`. Inference alternates between the `likelihood` of the
cells given the profiles, and the `regression` of the profiles given the cells. Taking expectations at each
step is `variational`, and drawing is `mcmc`. `directions` gives the start, `learning` sets the priors, and
`fit` is the way in.
"""
