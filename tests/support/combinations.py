"""A pairwise covering array of the features of a fit, and synthetic data in which every input matters."""

from functools import cache
from itertools import combinations, product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from hostfactor import FactorClassifier, FactorModel, FactorOrdinal, FactorRegressor, FactorSurvival
from hostfactor._simulation import make_ordinal_target, make_survival_target

SHORT_CHAIN = {"n_burnin": 25, "n_draws": 25, "n_chains": 1}
METHODS = {
    "vb": {},
    "online": {"inference": "online"},
    "gibbs": {"inference": "gibbs", **SHORT_CHAIN},
    "ibp": {"prior": "ibp", **SHORT_CHAIN},
}
HEADS = ["logistic", "probit", "svm"]
ESTIMATORS = {"continuous": FactorRegressor, "ordinal": FactorOrdinal, "survival": FactorSurvival}
BACKENDS = ["dense", "sparse", "disk", "cluster"]
# A case either has or lacks each of these.
OPTIONS = [
    *("covariates", "missing", "predictors", "nonlinear", "weights", "views", "cohorts", "rank", "panel", "no_direct"),
    *("atlas", "prior_sets", "symbols", "associations", "signatures"),
]
DIMENSIONS = [[*HEADS, *ESTIMATORS], list(METHODS), BACKENDS, *([f"not {option}", option] for option in OPTIONS)]
# The unsupported pairs, and a part of their error messages.
INVALID_PAIRS = {
    ("gibbs", "disk"): "needs the data in memory",
    ("ibp", "disk"): "needs the data in memory",
    ("online", "cluster"): "cannot use a cluster",
    ("gibbs", "panel"): "panel_size needs inference 'vb'",
    ("ibp", "panel"): "Only the 'horseshoe' prior uses 'panel_size'",
    ("gibbs", "atlas"): "Only variational inference uses atlas",
    ("ibp", "atlas"): "Only variational inference uses atlas",
    ("gibbs", "prior_sets"): "Only variational inference uses prior_sets",
    ("ibp", "prior_sets"): "Only variational inference uses prior_sets",
}
OUTCOME_OPTIONS = {"ordinal": "--ordinal y", "survival": "--survival time,event"}
COMMAND_LINE_OPTIONS = {
    "covariates": "--covariate batch",
    "predictors": "--predictor age",
    "nonlinear": "--nonlinear",
    "cohorts": "--cohort study",
    "no_direct": "--no-direct-genes",
    "atlas": "--atlas atlas.npz",
    "prior_sets": "--prior-sets sets.gmt",
    "symbols": "--gene-table genes.csv",
}
N_TRAIN = 240
N_TEST = 200
GENES_PER_FACTOR = 30
N_GENES = 3 * GENES_PER_FACTOR
N_PROTEINS = 16
PANEL_SIZE = 20
GENES = [f"GENE{index}" for index in range(N_GENES)]
PROTEINS = [f"PROTEIN{index}" for index in range(N_PROTEINS)]
SYMBOL_BY_PROBE = {f"{index}_at": gene for index, gene in enumerate(GENES)}
PRIOR_SETS = {"third factor": GENES[-GENES_PER_FACTOR:]}


def generate_cases():
    """Cover every valid pair of choices greedily. Each case starts with an outcome type, a method and a backend.

    A case starts from one uncovered pair, and takes in each other dimension the choice that covers the most new pairs.
    A tie goes to the first choice, which is the cheapest.
    """
    pairs = [pair for first, second in combinations(DIMENSIONS, 2) for pair in product(first, second)]
    uncovered = [frozenset(pair) for pair in pairs if pair not in INVALID_PAIRS]
    invalid = set(map(frozenset, INVALID_PAIRS))
    while uncovered:
        case = set(uncovered[0])
        uncovered_set = set(uncovered)
        for choices in DIMENSIONS:
            if case.isdisjoint(choices):
                pairs_by_choice = {choice: {frozenset([choice, other]) for other in case} for choice in choices}
                valid_choices = [choice for choice in choices if invalid.isdisjoint(pairs_by_choice[choice])]
                case.add(max(valid_choices, key=lambda choice: len(pairs_by_choice[choice] & uncovered_set)))
        uncovered = [pair for pair in uncovered if not pair <= case]
        yield [
            choice for choices in DIMENSIONS for choice in choices if choice in case and not choice.startswith("not ")
        ]


def make_population():
    """Generate the loadings of three disjoint networks, and the genes' means on two platforms."""
    rng = np.random.default_rng(0)
    loadings = np.repeat(np.eye(3), GENES_PER_FACTOR, axis=1) * rng.uniform(0.7, 1.1, N_GENES)
    loadings *= rng.choice([-1, 1], N_GENES)
    return SimpleNamespace(loadings=loadings, gene_means=rng.uniform(7, 12, (2, N_GENES)))


def make_samples(case, n_samples, seed):
    """Generate samples in which factor 0 acts linearly, factor 1 nonlinearly, and the proteins have a private factor.

    `causes` has a column for each term of the true linear predictor that `case` includes.
    """
    population = make_population()
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(n_samples, 3))
    protein_scores, age = rng.normal(size=(2, n_samples))
    batch = rng.choice([-1, 1], n_samples)
    terms = {
        "genes": scores[:, 0],
        "views": protein_scores,
        "predictors": age,
        "nonlinear": 1.5 * np.cos(1.5 * scores[:, 1]),
    }
    causes = pd.DataFrame({name: term for name, term in terms.items() if name == "genes" or name in case})

    if "covariates" in case:
        # The batch acts on the genes exactly as factor 0 does, so only the covariate separates the two.
        scores = scores + np.outer(batch, [1, 0, 0])
    latent = scores @ population.loadings + rng.normal(0, 0.5, (n_samples, N_GENES))
    X = np.sinh(4 * latent) if "rank" in case else latent + population.gene_means[0]
    cohorts = np.resize(["first", "second"], n_samples)
    if "cohorts" in case:
        second_platform = 1e9 + 1e7 * latent if "rank" in case else 2 ** (latent + population.gene_means[1])
        X = np.where(cohorts[:, None] == "second", second_platform, X)
    if "missing" in case:
        X[rng.random(X.shape) < 0.05] = np.nan

    proteins = np.outer(protein_scores, np.resize([1, -1], N_PROTEINS)) + rng.normal(0, 0.5, (n_samples, N_PROTEINS))
    lacks_proteins = (np.arange(n_samples) % 5 == 0) & ("views" in case)
    proteins[lacks_proteins] = np.nan
    variables = {"covariates": {"batch": np.where(batch > 0, "a", "b")}, "predictors": {"age": 50 + 10 * age}}
    return SimpleNamespace(
        X=X,
        proteins=proteins,
        lacks_proteins=lacks_proteins,
        causes=causes,
        batch=batch,
        cohorts=cohorts,
        variables={name: columns for name, columns in variables.items() if name in case},
    )


def make_target(outcome_type, eta, rng):
    if outcome_type == "survival":
        return make_survival_target(1.5 * eta, rng)
    if outcome_type == "ordinal":
        return pd.Series(make_ordinal_target(2 * eta, rng))
    level = pd.Series(eta + rng.normal(0, 0.3, len(eta)))
    if outcome_type == "continuous":
        return level
    return (level > level.median()).map({True: "sick", False: "not sick"})


def get_gene_ids(case):
    """Return the column names of the expression values, which are probes if `case` has "symbols"."""
    return list(SYMBOL_BY_PROBE) if "symbols" in case else GENES


def make_training_data(case):
    """Return the training samples, their outcome and their weights."""
    samples = make_samples(case, 2 * N_TRAIN if "weights" in case else N_TRAIN, seed=1)
    # With weights, a second half of the samples has the opposite outcomes and a weight near zero.
    has_full_weight = np.arange(len(samples.X)) < N_TRAIN
    eta = np.where(has_full_weight, 1, -1) * samples.causes.sum(axis=1).to_numpy()
    y = make_target(case[0], eta, np.random.default_rng(2))
    if "missing" in case:
        y = y.astype(object)
        y.iloc[:10] = None
    return samples, y, np.where(has_full_weight, 1, 0.01)


def make_test_data(case):
    """Return new samples and their outcome."""
    samples = make_samples(case, N_TEST, seed=3)
    return samples, make_target(case[0], samples.causes.sum(axis=1).to_numpy(), np.random.default_rng(4))


@cache
def fit_atlas():
    """Fit an atlas of factors 0 and 1 to other samples. Factor 2 is left to the prior set."""
    X = pd.DataFrame(make_samples([], N_TRAIN, seed=5).X, columns=GENES)
    return FactorModel(atlas=None).fit(X.iloc[:, : 2 * GENES_PER_FACTOR])


def make_signatures():
    """Make one signature of factor 0, on which every outcome depends, and one of the irrelevant factor 2."""
    signed_genes = np.char.add(np.where(make_population().loadings.sum(axis=0) < 0, "-", ""), GENES).tolist()
    return {"relevant": signed_genes[:6], "irrelevant": signed_genes[-6:]}


def get_settings(case):
    """Return the settings that Python and the command line share."""
    outcome_type, method, *_ = case
    settings = dict(METHODS[method])
    if outcome_type in HEADS:
        settings["head"] = outcome_type
    if "rank" in case:
        settings["likelihood"] = "rank"
    if "panel" in case:
        settings["panel_size"] = PANEL_SIZE
    return settings


def convert_to_python_input(case, samples, directory=None):
    """Convert the values to the argument X. With a `directory`, they are stored as the backend of `case` requires."""
    X = pd.DataFrame(samples.X, columns=get_gene_ids(case))
    if directory is not None and "sparse" in case:
        X = SimpleNamespace(X=sparse.csr_array(samples.X), var_names=X.columns)
    elif directory is not None and "disk" in case:
        np.save(directory / "x.npy", samples.X)
        X = SimpleNamespace(X=np.load(directory / "x.npy", mmap_mode="r"), var_names=X.columns)
    return {"expression": X, "protein": pd.DataFrame(samples.proteins, columns=PROTEINS)} if "views" in case else X


def fit_in_python(case, directory, scheduler=None):
    """Fit the estimator that `case` describes."""
    samples, y, weights = make_training_data(case)
    fit_arguments = dict(samples.variables)
    if "weights" in case:
        fit_arguments["sample_weight"] = weights
    if "cohorts" in case:
        fit_arguments["cohorts"] = samples.cohorts
    estimator = ESTIMATORS.get(case[0], FactorClassifier)(
        nonlinear="nonlinear" in case,
        direct_genes="no_direct" not in case,
        atlas=fit_atlas() if "atlas" in case else "auto",
        prior_sets=PRIOR_SETS if "prior_sets" in case else None,
        gene_symbols=SYMBOL_BY_PROBE if "symbols" in case else None,
        scheduler=scheduler,
        **get_settings(case),
    )
    return estimator.fit(convert_to_python_input(case, samples, directory), y, **fit_arguments)


def write_input_files(case, samples, y, name):
    """Write the samples to files whose names start with `name`, and return the arguments that read them."""
    sample_ids = pd.Index([f"{name}{index}" for index in range(len(y))], name="sample")
    X = pd.DataFrame(samples.X, sample_ids, get_gene_ids(case))
    if "sparse" in case or "disk" in case:
        anndata = pytest.importorskip("anndata")
        arguments = f"{name}.h5ad"
        values = sparse.csr_array(samples.X) if "sparse" in case else samples.X
        anndata.AnnData(values, obs=X.iloc[:, :0], var=X.T.iloc[:, :0]).write_h5ad(arguments)
    else:
        arguments = f"{name}.csv"
        X.to_csv(arguments)
    if "views" in case:
        pd.DataFrame(samples.proteins, sample_ids, PROTEINS)[~samples.lacks_proteins].to_csv(f"{name}-proteins.csv")
        arguments += f" --view protein={name}-proteins.csv"
    metadata = y if isinstance(y, pd.DataFrame) else y.to_frame("y")
    for columns in samples.variables.values():
        metadata = metadata.assign(**columns)
    if "cohorts" in case:
        metadata = metadata.assign(study=samples.cohorts)
    metadata.set_axis(sample_ids).to_csv(f"{name}-samples.csv")
    return f"{arguments} --samples {name}-samples.csv"


def build_fit_arguments(case, scheduler=None):
    """Write the input files of `case` to the working directory, and return the arguments of `fit` or `cv`."""
    samples, y, _ = make_training_data(case)
    arguments = [write_input_files(case, samples, y, "train"), OUTCOME_OPTIONS.get(case[0], "--outcome y")]
    arguments += [f"--{name.replace('_', '-')} {value}" for name, value in get_settings(case).items()]
    arguments += [option for name, option in COMMAND_LINE_OPTIONS.items() if name in case]
    if scheduler:
        arguments.append(f"--scheduler {scheduler}")
    if "atlas" in case:
        fit_atlas().save("atlas.npz")
    Path("sets.gmt").write_text("".join("\t".join([name, "na", *genes]) for name, genes in PRIOR_SETS.items()))
    pd.Series(SYMBOL_BY_PROBE, name="symbol").rename_axis("probe").to_csv("genes.csv")
    return " ".join(arguments)
