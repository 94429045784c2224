"""DeLorean beside the dense model in NumPyro: ``python benchmarks/delorean_baseline.py [advi] [nuts]``.

Both fit Shalek's 307 cells × 74 genes with the same priors. The baseline's compilation is not timed, and its
runs are cut short in ways that flatter it, so the ratios are lower bounds.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from delorean_accuracy import PAPER_SETTINGS, load
from numpyro import distributions, infer
from numpyro.infer.autoguide import AutoNormal

import timeflow as tf

SETTINGS = PAPER_SETTINGS["shalek"]
ADVI_STEPS = 120
NUTS_DRAWS = 3
NUTS_STEP = 0.15


def dense_model(course):
    """Give the paper's model: a Cholesky factor of cells × cells for each gene."""
    values = np.asarray(course.X - course.X.mean(axis=0), dtype=np.float64).T
    captures, params = course.obs["capture"].to_numpy(), course.uns["delorean"]["params"]
    n_genes, n_cells = values.shape

    def model():
        prior = distributions.TruncatedNormal(low=-params["truncate"], high=params["truncate"])
        tau = captures + SETTINGS["sigma_tau"] * numpyro.sample("offset", prior.expand([n_cells]).to_event())
        psi, omega = (
            numpyro.sample(
                name, distributions.LogNormal(*params[f"log_{name}_prior"]).expand([n_genes]).to_event()
            )
            for name in ("psi", "omega")
        )
        scaled = jnp.sqrt(3) * jnp.abs(tau[:, None] - tau) / SETTINGS["length_scale"]
        covariance = psi[:, None, None] * (1 + scaled) * jnp.exp(-scaled) + omega[:, None, None] * jnp.eye(
            n_cells
        )
        numpyro.sample("values", distributions.MultivariateNormal(0, covariance).to_event(), obs=values)

    return model


def timed_fit(course, inference):
    start = time.perf_counter()
    tf.tl.delorean(course, "capture", inference=inference, **SETTINGS)
    return time.perf_counter() - start


def advi(course):
    ours = np.median([timed_fit(course, "variational") for _ in range(3)])
    model = dense_model(course)
    svi = infer.SVI(model, AutoNormal(model), numpyro.optim.Adam(0.05), infer.Trace_ELBO())
    update = jax.jit(svi.update)
    state, loss = update(svi.init(jax.random.key(0)))
    losses, start = [float(loss)], time.perf_counter()
    for _ in range(ADVI_STEPS):
        state, loss = update(state)
        losses.append(float(loss))
    theirs = time.perf_counter() - start
    trace = [round(-part.mean()) for part in np.array_split(np.array(losses), 6)]
    print(
        f"variational: {ours:.2f} s. ADVI: {theirs:.0f} s for {ADVI_STEPS} steps. Ratio {theirs / ours:.0f}."
    )
    print(f"  ADVI's bounds: {trace}; ours: {course.uns['delorean']['diagnostics']['bounds'][-1]:.0f}")


def nuts(course):
    """Spare NUTS its warm-up by giving it our draws' mode and scales, and count every draw as effective."""
    seconds = timed_fit(course, "mcmc")
    fit, captures = course.uns["delorean"], course.obs["capture"].to_numpy()
    limit = fit["params"]["truncate"]
    offsets = (course.obsm["delorean_draws"] - captures[:, None]) / SETTINGS["sigma_tau"]
    offsets = np.clip(offsets, -0.999 * limit, 0.999 * limit).astype(np.float64)
    omega, psi = (
        fit["chains"][name].reshape(course.n_vars, -1).astype(np.float64) for name in ("omega", "psi")
    )
    unconstrained = np.concatenate([2 * np.arctanh(offsets / limit), np.log(omega), np.log(psi)])
    kernel = infer.NUTS(
        dense_model(course),
        step_size=NUTS_STEP,
        inverse_mass_matrix=unconstrained.var(axis=1),
        init_strategy=infer.init_to_value(
            values={"offset": offsets[:, 0], "omega": omega[:, 0], "psi": psi[:, 0]}
        ),
    )
    state = kernel.init(jax.random.key(0), 0, None, (), {})
    draw = jax.jit(lambda state: kernel.sample(state, (), {})).lower(state).compile()
    steps, start = [], time.perf_counter()
    for _ in range(NUTS_DRAWS):
        state = draw(state)
        steps.append((int(state.num_steps), round(float(state.accept_prob), 2)))
    theirs = NUTS_DRAWS / (time.perf_counter() - start)
    print(f"NUTS: at most {theirs:.3f} effective samples/s; (gradients, acceptance) of its draws: {steps}")
    for name, ess in (
        ("least", fit["diagnostics"]["min_ess"]),
        ("median", course.obs["delorean_ess"].median()),
    ):
        print(f"  MCMC in {seconds:.1f} s: {name} {ess / seconds:.0f}/s. Ratio {ess / seconds / theirs:.0f}.")


if __name__ == "__main__":
    numpyro.enable_x64()
    shalek = load("shalek")
    timed_fit(shalek, "variational")
    for part in sys.argv[1:] or ("advi", "nuts"):
        {"advi": advi, "nuts": nuts}[part](shalek)
