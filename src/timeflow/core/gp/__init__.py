"""DeLorean (Reid and Wernisch 2016): Gaussian-process profiles over latent pseudotimes.

Pseudotimes fall into the bins of a fine grid, and profiles are sums of the kernel's leading
eigenfunctions. Inference alternates between `cells` given profiles and `regression`, profiles given
cells. Drawing at each step is `mcmc`, and taking expectations is `variational`. `fit` is the way in.
"""
