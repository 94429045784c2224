"""DeLorean: its priors, start, solvers and conditions."""
