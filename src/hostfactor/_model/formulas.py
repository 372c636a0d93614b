"""A model's signature as text that can be evaluated without hostfactor."""

import numpy as np
import pandas as pd

from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.tables import build_predictor_weight_table, build_signature_table
from hostfactor._preprocessing.scale import MAX_CT
from hostfactor._preprocessing.view_transform import ViewTransform

# A sum of more terms than this is not written out in a formula, but refers to the columns of a table.
MAX_FORMULA_TERMS = 50


def format_formulas(model: FittedModel) -> dict[str, str]:
    """Write each task's signature as assignments that are separated by semicolons. The last one gives the score.

    In a formula, [NAME] is the measured value of a gene or predictor, and x(v) is the log transform of a value v. The
    keys are the tasks. A panel of several cohorts also has a formula for each cohort's raw values, as "TASK in COHORT".
    """
    formulas = _format_task_formulas(model, MAX_FORMULA_TERMS)
    for cohort in model.cohorts if model.is_panel else []:
        # No table has the weights of a cohort, so all of its terms are written out.
        cohort_formulas = _format_task_formulas(model.replace_views(cohort.views), len(model.modeled_genes))
        formulas |= {f"{task} in {cohort.name}": formula for task, formula in cohort_formulas.items()}
    return formulas


def add_formula_columns(table: pd.DataFrame, model: FittedModel) -> pd.DataFrame:
    """Add each task's formula to the first of its rows in the table of a signature or a panel."""
    formulas = format_formulas(model)
    if "task" in table.index.names:
        tasks = table.index.get_level_values("task")
        return table.assign(formula=np.where(tasks.duplicated(), "", tasks.map(formulas)))
    columns = {}
    for key, formula in formulas.items():
        column_name = "formula" if model.task_names == [key] else f"formula({key})"
        columns[column_name] = [formula] + [""] * (len(table) - 1)
    return table.assign(**columns)


def _format_task_formulas(model: FittedModel, max_terms: int) -> dict[str, str]:
    used_views = [view for view in model.views if len(view.selected_indices)]
    # With several views, a numeric suffix tells their functions apart.
    suffixes = {view.name: str(number) if len(used_views) > 1 else "" for number, view in enumerate(used_views, 1)}
    transform_steps = []
    if any(cohort.views for cohort in model.cohorts):
        transform_steps.append("[gene] = its log2 value on the common scale of the cohorts, and not its raw value")
    for view in used_views:
        gene_prefix = model.get_gene_prefix(view)
        transform_steps += _format_nondetect_steps(view, gene_prefix, max_terms)
        transform_steps += _format_transform_steps(view, gene_prefix, suffixes[view.name])

    signature = build_signature_table(model).assign(view=np.tile(model.gene_views, len(model.task_names)))
    formulas = {}
    for task, task_rows in signature.groupby("task", sort=False):
        gene_rows = task_rows.droplevel("task").dropna()
        terms = _format_gene_terms(gene_rows, suffixes, max_terms) + _format_additive_terms(model, str(task))
        score_step = f"score = {task_rows['intercept'].iloc[0]:.6g} {' '.join(terms)}"
        formulas[str(task)] = "; ".join([*transform_steps, score_step])
    return formulas


def _format_gene_terms(gene_rows: pd.DataFrame, suffixes: dict[str, str], max_terms: int) -> list[str]:
    if len(gene_rows) <= max_terms:
        return [
            f"{weight:+.6g} * (x{suffixes[view_name]}([{gene}]) {-mean:+.6g})"
            for gene, weight, mean, view_name in gene_rows[["weight", "mean", "view"]].itertuples()
        ]
    terms = []
    for view_name, suffix in suffixes.items():
        scope = f" over view {view_name}" if suffix else ""
        terms.append(f"+ sum(weight * (x{suffix}([gene]) - mean)){scope}")
    return terms


def _format_nondetect_steps(view: ViewTransform, gene_prefix: str, max_terms: int) -> list[str]:
    """Write the assignments that replace a code for "not detected" by the gene's detection limit."""
    limits = view.detection_limits
    if limits is None:
        return []
    genes = [view.genes[index] for index in view.required_indices if view.genes[index] in limits.values]
    codes = " or ".join(f"{code:g}" for code in limits.codes)
    if len(genes) > max_terms:
        return [f"[gene] = its detection limit if it is {codes}, which needs the saved model"]
    return [f"[{gene_prefix}{gene}] = {limits.values[gene]:.6g} if it is {codes}" for gene in genes]


def _format_additive_terms(model: FittedModel, task: str) -> list[str]:
    terms = []
    if model.clinical is not None:
        for (name, level), weight, mean in build_predictor_weight_table(model).xs(task).itertuples():
            value = f"([{name}] is {level!r})" if level else f"[{name}]"
            terms.append(f"{weight:+.6g} * ({value} {-mean:+.6g})")
    if any(model.task_names[kernel.task] == task for kernel in model.kernels or []):
        terms.append("+ the nonlinear part, which needs the saved model")
    return terms


def _format_transform_steps(view: ViewTransform, gene_prefix: str, suffix: str) -> list[str]:
    """Write the assignments that define the view's function x(v), and its size factor if it has reference genes."""
    function = f"x{suffix}(v)"
    conversion = view.conversion
    if view.rank_transform is not None:
        return [f"{function} = the normal score of v among the training values, which needs the saved model"]
    if conversion is not None and conversion.kind == "fractions":
        fraction = f"v / {conversion.total:g}"
        return [f"{function} = log2(({fraction} + {conversion.margin:g}) / (1 - {fraction} + {conversion.margin:g}))"]
    if conversion is not None and conversion.kind == "shares":
        log_ratio = f"log2(v / the sample's total + {conversion.margin:.6g})"
        return [f"{function} = {log_ratio}, less its mean over all features"]

    log_transform = view.log_transform
    reference_weights = view.reference_weights
    size_factor = f"size{suffix}"
    operands = [_format_abundance(view, "v")]
    if log_transform.scale == "linear":
        operands.append(f"{log_transform.offset:.6g}")
    if reference_weights:
        operands.append(size_factor)
    shifted_log = f"log2(1 + {' / '.join(operands)})"
    if not reference_weights:
        expression = _format_log_value(view, "v") if log_transform.scale == "log" else shifted_log
        return [f"{function} = {expression}"]

    if len(reference_weights) <= MAX_FORMULA_TERMS:
        size_expression = " + ".join(
            f"{weight:.6g} * {_format_abundance(view, f'[{gene_prefix}{gene}]')}"
            for gene, weight in reference_weights.items()
        )
    else:
        scope = f", view {view.name}" if suffix else ""
        size_expression = f"sum(reference * {_format_abundance(view, '[gene]')}) over library_size.tsv{scope}"
    expression = shifted_log if log_transform.offset else f"{_format_log_value(view, 'v')} - log2({size_factor})"
    return [f"{size_factor} = {size_expression}", f"{function} = {expression}"]


def _format_log_value(view: ViewTransform, value: str) -> str:
    """Write the log2 abundance of a `value` that is a log or a Ct."""
    return f"({MAX_CT:g} - {value})" if view.is_ct else value


def _format_abundance(view: ViewTransform, value: str) -> str:
    """Write the abundance of `value` on the linear scale."""
    if view.log_transform.scale != "log":
        return value
    power = f"2^{_format_log_value(view, value)}"
    return f"({power} - 1)" if view.log_transform.offset else power
