"""The options for files, metadata columns, evaluation and output, in dataclasses of those that are used together."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from hostfactor._errors import InputError
from hostfactor._settings import (
    Settings,
    validate_settings,
)
from hostfactor.cli._declarations import Panel, Paths, Strings, declare_flag, declare_option
from hostfactor.cli._model_options import ScaleOption, parse_per_view_values


@dataclass(kw_only=True)
class FileOptions:
    """Which files to read, and how."""

    samples: Annotated[
        Paths,
        declare_option(
            Panel.FILES,
            "TABLE +",
            "The sample metadata, with one row per sample. Give one table for all expression files, or one for "
            "each in the same order.",
        ),
    ] = None
    view: Annotated[
        Strings,
        declare_option(Panel.FILES, "NAME=FILE +", "Another assay of the same samples, such as protein=proteins.tsv."),
    ] = None
    genes_in: Annotated[
        str, declare_option(Panel.INPUT_FORMAT, "auto|rows|columns", "The axis of the table that has the genes.")
    ] = "auto"
    layer: Annotated[
        Strings,
        declare_option(
            Panel.INPUT_FORMAT,
            "[VIEW=]NAME +",
            "The matrix, quantity or taxonomic rank to read from a file that has several.",
        ),
    ] = None
    platform: Annotated[
        Paths,
        declare_option(
            Panel.INPUT_FORMAT,
            "TABLE +",
            "A table that maps probes to genes. The probes are renamed, and those of one gene are merged.",
        ),
    ] = None
    where: Annotated[
        Strings,
        declare_option(
            Panel.SAMPLES,
            "COLUMN=VALUE,... +",
            "Use only the samples that satisfy this condition. The operators are =, !=, <, <=, > and >=.",
        ),
    ] = None

    def parse_views(self) -> list[tuple[str, Path]]:
        """Return the name and path of each --view."""
        return [_parse_named_path("--view", text) for text in self.view or []]

    def list_paths(self) -> list[Path]:
        """Return the paths of all files that these options name."""
        view_paths = [path for _, path in self.parse_views()]
        return [*(self.samples or []), *(self.platform or []), *view_paths]


@dataclass(kw_only=True)
class CohortOptions:
    """How to identify cohorts, and how to harmonize their labels."""

    cohort: Annotated[
        str | None,
        declare_option(
            Panel.SAMPLES, "COLUMN", "The column that gives each sample's cohort, if one file contains several cohorts."
        ),
    ] = None
    label: Annotated[
        Strings,
        declare_option(
            Panel.SAMPLES,
            "CLASS=VALUE,... +",
            "Rename these outcome values to CLASS. The value * matches all values that are not listed.",
        ),
    ] = None


_Group = Annotated[
    str | None,
    declare_option(
        Panel.SAMPLES, "COLUMN", "The column that identifies subjects with several samples. By default, it is detected."
    ),
]


@dataclass(kw_only=True)
class ColumnOptions:
    """The roles of the metadata columns."""

    outcome: Annotated[Strings, declare_option(Panel.OUTCOMES, "COLUMN +", "A categorical or continuous outcome.")] = (
        None
    )
    survival: Annotated[
        Strings,
        declare_option(
            Panel.OUTCOMES,
            "TIME,EVENT +",
            "The time and event columns of a survival outcome. EVENT=VALUE specifies the value that marks an event.",
        ),
    ] = None
    ordinal: Annotated[
        Strings,
        declare_option(
            Panel.OUTCOMES,
            "COLUMN=LOW,...,HIGH +",
            "An ordinal outcome, with its classes in ascending order. Numeric classes need no list.",
        ),
    ] = None
    positive: Annotated[
        Strings,
        declare_option(
            Panel.OUTCOMES,
            "CLASS +",
            "The positive class of a binary outcome. By default, it is the class that is not the control.",
        ),
    ] = None
    group: _Group = None
    time: Annotated[
        str | None,
        declare_option(
            Panel.SAMPLES,
            "COLUMN",
            "The visit or time of each sample. The association tests then include each outcome's interaction with "
            "time.",
        ),
    ] = None
    predictor: Annotated[
        Strings,
        declare_option(
            Panel.SAMPLES,
            "COLUMN +",
            "A clinical variable, such as stage, that predicts the outcomes together with the genes.",
        ),
    ] = None
    covariate: Annotated[
        Strings,
        declare_option(Panel.SAMPLES, "COLUMN +", "A variable, such as batch, whose effect is removed from the genes."),
    ] = None
    categorical: Annotated[
        Strings, declare_option(Panel.INPUT_FORMAT, "COLUMN +", "Read the numbers in this column as class codes.")
    ] = None
    continuous: Annotated[
        Strings,
        declare_option(Panel.INPUT_FORMAT, "COLUMN +", "Read the numbers in this column as a continuous variable."),
    ] = None
    no_group: Annotated[
        bool,
        declare_flag(
            Panel.INPUT_FORMAT, "--no-group", "Treat all samples as independent, and do not detect repeated subjects."
        ),
    ] = False


@dataclass(kw_only=True)
class AnnotationOptions:
    """How factors are annotated with gene sets."""

    gene_sets: Annotated[
        Paths,
        declare_option(
            Panel.ANNOTATION,
            "FILE +",
            "The gene sets for the enrichment tests: a GMT file, an OBO file with its GAF file, or 'bundled', "
            "which is the default.",
        ),
    ] = None
    gene_table: Annotated[
        Path | None,
        declare_option(
            Panel.ANNOTATION,
            "TABLE",
            "A table with the symbol of each gene id. Gene sets, signatures, panel genes and the atlas are "
            "matched through it.",
        ),
    ] = None
    gene_column: Annotated[
        str | None,
        declare_option(
            Panel.ANNOTATION, "COLUMN", "The column of --gene-table that has the symbols. By default, it is detected."
        ),
    ] = None
    network_rule: Annotated[
        str | None,
        declare_option(
            Panel.ANNOTATION,
            "posterior|3sd",
            "The rule that selects the members of a network. The default is posterior.",
        ),
    ] = None


_Signatures = Annotated[
    Strings,
    declare_option(
        Panel.COMPARISON,
        "NAME=GENE,-GENE,... +",
        "A published signature to compare with the model. A minus sign marks a down-regulated gene. A GMT "
        "file or a table of weights is also accepted.",
    ),
]


@dataclass(kw_only=True)
class CrossValidationOptions:
    """The folds of `cv`, and the comparisons that it reports."""

    folds: Annotated[
        int | None,
        declare_option(
            Panel.CROSS_VALIDATION, "N", "The number of folds. The default is 10, or one fold per cohort.", ge=2
        ),
    ] = None
    leave_out: Annotated[
        str | None,
        declare_option(
            Panel.CROSS_VALIDATION, "COLUMN", "Make one fold for each value of this column, such as each site."
        ),
    ] = None
    baselines: Annotated[
        bool,
        declare_flag(
            Panel.CROSS_VALIDATION,
            "--baselines",
            "Also evaluate an elastic net, ridge regression and the two-step fit on the same folds.",
        ),
    ] = False
    by: Annotated[
        Strings,
        declare_option(Panel.CROSS_VALIDATION, "COLUMN +", "Also compute the metrics for each value of this column."),
    ] = None
    jobs: Annotated[
        int | None,
        declare_option(
            Panel.CROSS_VALIDATION,
            "N",
            "The number of folds that run in parallel. The default is the number of cores.",
            ge=1,
        ),
    ] = None
    signature: _Signatures = None


@dataclass(kw_only=True)
class AlignmentOptions:
    """How a saved model is adapted to new samples."""

    scale: ScaleOption = None
    align: Annotated[
        bool,
        declare_flag(
            Panel.ALIGNMENT,
            "--align",
            "Align the model to these samples, and estimate their class frequencies without labels.",
        ),
    ] = False
    prevalence: Annotated[
        Strings,
        declare_option(
            Panel.ALIGNMENT,
            "P +",
            "Align the model, given the frequency of the positive class. For more than two classes, repeat CLASS=P.",
        ),
    ] = None
    reference: Annotated[
        str | None,
        declare_option(
            Panel.ALIGNMENT, "COLUMN=CLASS", "Align the model by the samples that have this class in the metadata."
        ),
    ] = None

    @property
    def is_requested(self) -> bool:
        """Whether any option asks for alignment."""
        return self.align or bool(self.prevalence or self.reference)

    @property
    def column_names(self) -> list[str]:
        """The metadata columns that alignment reads."""
        return [self.reference.partition("=")[0].strip()] if self.reference else []

    def parse_scale(self, view_names: Sequence[str]) -> str | dict[str, str]:
        """Return the scale of all views, or of each view by name."""
        return parse_per_view_values("scale", self.scale, view_names)

    def validate_scale(self) -> None:
        """Raise an `InputError` for an unknown scale, before any file is read."""
        validate_settings(Settings(scale=self.parse_scale([])))


@dataclass(kw_only=True)
class ValidationOptions:
    """The labels and metrics of `validate`."""

    outcome: Annotated[
        Strings,
        declare_option(
            Panel.OUTCOMES,
            "COLUMN +",
            "The outcome column, if its name differs from that in training. For survival, give TIME and then "
            "EVENT[=VALUE].",
        ),
    ] = None
    positive: Annotated[
        str | None,
        declare_option(
            Panel.OUTCOMES, "CLASS", "The positive class of a binary outcome. By default, it is that of the model."
        ),
    ] = None
    specificity: Annotated[
        float, declare_option(Panel.CLINICAL_TEST, "P", "Report the sensitivity at this specificity.")
    ] = 0.9
    group: _Group = None
    signature: _Signatures = None


@dataclass(kw_only=True)
class OutputOptions:
    """The additional files that `predict` writes."""

    explain: Annotated[
        Path | None,
        declare_option(Panel.ADDITIONAL_OUTPUT, "FILE", "Write the contribution of each network to each prediction."),
    ] = None
    explain_views: Annotated[
        Path | None,
        declare_option(Panel.ADDITIONAL_OUTPUT, "FILE", "Write the contribution of each view to each prediction."),
    ] = None
    impute: Annotated[
        Strings,
        declare_option(Panel.ADDITIONAL_OUTPUT, "VIEW=FILE +", "Write this view with its missing values imputed."),
    ] = None
    save_model: Annotated[
        Path | None,
        declare_option(
            Panel.ALIGNMENT, "FILE", "Save the aligned model, which then predicts single samples of this platform."
        ),
    ] = None

    def parse_imputation_paths(self) -> dict[str, Path]:
        """Return the output path of each view that --impute names."""
        return dict(_parse_named_path("--impute", text) for text in self.impute or [])

    def list_paths(self) -> list[Path]:
        """Return the paths of all files that these options name."""
        paths = [self.explain, self.explain_views, self.save_model, *self.parse_imputation_paths().values()]
        return [path for path in paths if path is not None]


def _parse_named_path(option: str, text: str) -> tuple[str, Path]:
    name, _, path = (part.strip() for part in text.partition("="))
    if not name or not path:
        raise InputError(f"{option} {text!r} must have the form VIEW=FILE, as in protein=proteins.tsv.")
    return name, Path(path).expanduser()  # The shell does not expand ~ after =.
