"""Declarative descriptions of the tables that quantification pipelines write, in the patterns of `column_patterns`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import inf

import pandas as pd

from hostfactor._io.parsing import FormatScale

type RowFilter = Callable[[pd.Series], pd.Series]


@dataclass(frozen=True)
class Layout:
    """The columns and conventions of one tool's output.

    Attributes
    ----------
    name : str
        A noun phrase for messages.
    required_columns : tuple of str
        Patterns that must all match, in addition to one of the `quantities`.
    is_identified_without_quantity : bool
        Whether `required_columns` suffice to identify the layout, so that a table without `quantities` is invalid.
    paired_columns : tuple of str
        Patterns that must all match for the same sample.
    max_columns : float
        The maximum width, for a layout whose patterns a wide table might match by chance.
    id_column : str
        The gene ids. If no column matches, the ids are detected as in any table.
    quantities : mapping
        The scale of each quantity, by the pattern of its columns. The first is the default. If there are none, all
        numeric columns are read, with the scale `scale`.
    other_quantities : mapping
        Quantities that are read only on request.
    fraction : tuple of str
        The patterns of two signals, whose beta value, first / (first + second), is the default quantity.
    ignored_columns : str
        Columns that a pattern of `quantities` would match by mistake.
    total_pattern : str
        A regular expression for the apparent sample names of totals. They are excluded beside other samples.
    part_suffix : str
        A regular expression for the suffix of a column that is one term of a sample's value.
    annotation_columns : str
        Other columns to read as text.
    row_filters : mapping
        By column pattern, a function that returns the mask of the rows that are not measurements.
    omits_undetected : bool
        Whether the tool writes a blank cell or no row, and not 0, for a feature that it did not detect.
    has_nested_ranks : bool
        Whether the rows are taxa of several ranks, so that --layer names a rank and not a quantity.
    sample_column, channel_column, view_column : str
        In a long table, the columns that name the sample, its channel in a multiplexed run, and the view of each row.
    probe_set_column : str
        The column that may assign the rows to several samples per lane.
    implicit_header, first_row_pattern
        For a file without a header, its column names and a regular expression for its first row.
    """

    name: str
    required_columns: tuple[str, ...] = ()
    is_identified_without_quantity: bool = False
    paired_columns: tuple[str, ...] = ()
    max_columns: float = inf
    id_column: str = ""
    quantities: Mapping[str, FormatScale | None] = field(default_factory=dict)
    other_quantities: Mapping[str, FormatScale | None] = field(default_factory=dict)
    fraction: tuple[str, ...] = ()
    ignored_columns: str = ""
    total_pattern: str = ""
    part_suffix: str = ""
    scale: FormatScale | None = None
    annotation_columns: str = ""
    row_filters: Mapping[str, RowFilter] = field(default_factory=dict)
    omits_undetected: bool = False
    has_nested_ranks: bool = False
    sample_column: str = ""
    channel_column: str = ""
    view_column: str = ""
    probe_set_column: str = ""
    implicit_header: tuple[str, ...] = ()
    first_row_pattern: str = ""


def _make_prefix_filter(regex: str) -> RowFilter:
    return lambda cells: cells.isin(filter(re.compile(regex, re.IGNORECASE).match, cells.unique()))


def _make_threshold_filter(threshold: float) -> RowFilter:
    return lambda cells: pd.to_numeric(cells.str.replace(",", "."), errors="coerce") > threshold


def _assign_scale(scale: FormatScale | None, *patterns: str) -> dict[str, FormatScale | None]:
    return dict.fromkeys(patterns, scale)


_STRAND_COLUMNS = ("unstranded", "stranded_first", "stranded_second")
_COUNT_COLUMNS = ("count", "counts", "read_count", "raw_count", "readcount", "expected_count", "est_counts", "NumReads")
_RATE_COLUMNS = ("TPM", "FPKM", "RPKM", "scaled_estimate", "reads_per_million_miRNA_mapped")
_COUNTS_AND_RATES = _assign_scale("counts", *_COUNT_COLUMNS) | _assign_scale("linear", *_RATE_COLUMNS)
OLINK_CONTROL_SAMPLE_REGEX = "(control_sample|neg_ctrl|plate_ctrl)"
_LONG_TABLE_SAMPLE_COLUMN = "sample|sample_id|sample_name"
_LONG_TABLE_GENE_COLUMN = "feature|feature_id|gene|gene_id|gene_name|symbol|protein|probe|assay|target_name|variable"
_CODE_CLASS_COLUMN = "Code Class|Class Name"
_CONTAMINANT_FILTER = _make_prefix_filter("(CON|REV)__|Cont_|contam_|cRAP-")
_PLUS_SIGN_FILTER = _make_prefix_filter(r"\+")
_VALUE_REGEX = r"(?i:[-+−<]?(\d+([.,]\d+)*(e[-+]?\d+)?|inf(inity)?)|nan?|#?n/a|#.+[!?]|undetermined)"

_METHYLATED_COLUMNS = (
    "{} Signal_B|{} Methylated Signal|{} Methylated Intensity|{} Methylated|{} Meth|Methylated Signal {}"
)
_UNMETHYLATED_COLUMNS = _METHYLATED_COLUMNS.replace("_B", "_A").replace("Meth", "Unmeth")
_FRAGPIPE_INTENSITIES = [
    f"{{}} {method}{peptides}Intensity"
    for peptides in ("", "Razor ", "Unique ", "Total ")
    for method in ("MaxLFQ ", "")
]
_FRAGPIPE_COUNTS = [f"{{}} {peptides}Spectral Count" for peptides in ("", "Razor ", "Unique ", "Total ")]
_SILAC_RATIOS = ("Ratio H/L", "Ratio M/L", "Ratio H/M")

_MAXQUANT = Layout(
    "a MaxQuant table",
    required_columns=("Protein IDs|Majority protein IDs|Proteins|LFQ intensity {}",),
    id_column="Protein IDs|Majority protein IDs",
    quantities=_assign_scale("linear", "LFQ intensity {}", "Intensity {}", "iBAQ {}"),
    ignored_columns="iBAQ peptides",
    part_suffix=r"___\d$",  # The number of modifications on the peptides of a site.
    annotation_columns="Proteins|Positions within proteins|Amino acid",
    row_filters={
        "Reverse|Decoy": _PLUS_SIGN_FILTER,
        "Potential contaminant|Contaminant": _PLUS_SIGN_FILTER,
        "Only identified by site": _PLUS_SIGN_FILTER,
        "Protein IDs": _CONTAMINANT_FILTER,
    },
)
_MAXQUANT_SILAC = replace(
    _MAXQUANT,
    name="a MaxQuant table of SILAC experiments",
    quantities=_assign_scale(
        "linear", *(f"{ratio}{kind} {{}}" for kind in (" normalized", "") for ratio in _SILAC_RATIOS)
    ),
    other_quantities=_assign_scale(
        "linear",
        *(f"{name}{label} {{}}" for name in ("Intensity", "LFQ intensity", "iBAQ") for label in ("", " L", " M", " H")),
    ),
    ignored_columns="|".join(
        ["iBAQ peptides"]
        + [f"{name} {label}" for name in ("Intensity", "LFQ intensity", "iBAQ") for label in "LMH"]
        + [f"{ratio} normalized" for ratio in _SILAC_RATIOS]
        + [
            f"{ratio} {statistic}{sample}"
            for ratio in _SILAC_RATIOS
            for statistic in ("variability", "count", "iso-count", "type", "localized", "nmods", "unmod. pep.")
            for sample in ("", " {}")
        ]
    ),
)
_FRAGPIPE = Layout(
    "a FragPipe table",
    required_columns=("Protein ID", "{} Spectral Count|{} Intensity"),
    id_column="Modified Sequence|Peptide Sequence|Protein ID",
    quantities=_assign_scale("linear", *_FRAGPIPE_INTENSITIES) | _assign_scale("counts", *_FRAGPIPE_COUNTS),
    # Without a sample name, or with one of these, a column describes all samples together.
    ignored_columns="|".join(
        pattern.format(total)
        for pattern in (*_FRAGPIPE_INTENSITIES, *_FRAGPIPE_COUNTS)
        for total in ("", "Combined", "Summarized")
    ),
    row_filters={"Protein": _CONTAMINANT_FILTER},
)
_METAPHLAN = Layout(
    "a MetaPhlAn table",
    required_columns=("clade_name",),
    id_column="clade_name",
    annotation_columns="NCBI_tax_id|clade_taxid",
    omits_undetected=True,
    has_nested_ranks=True,
)

# In order of precedence.
LAYOUTS = (
    # One row per sample and gene.
    Layout(
        "an Olink table",
        required_columns=("SampleID", "OlinkID"),
        is_identified_without_quantity=True,
        id_column="Assay|OlinkID",
        quantities=_assign_scale("log", "NPX", "PCNormalizedNPX") | _assign_scale("linear", "Quantified_value"),
        annotation_columns="UniProt",
        row_filters={
            "SampleType": _make_prefix_filter(".*control"),
            "SampleID": _make_prefix_filter(OLINK_CONTROL_SAMPLE_REGEX),
            "AssayType": _make_prefix_filter(".*_ctrl"),
            "Assay": _make_prefix_filter("(amplification|extension|incubation) control"),
        },
        sample_column="SampleID",
    ),
    Layout(
        "a DIA-NN report",
        required_columns=("Run", "Protein.Group"),
        is_identified_without_quantity=True,
        id_column="Protein.Group",
        quantities=_assign_scale("linear", "PG.MaxLFQ", "PG.Normalised", "PG.Quantity"),
        row_filters={
            "Q.Value": _make_threshold_filter(0.01),
            "Global.PG.Q.Value": _make_threshold_filter(0.01),
            "PG.Q.Value": _make_threshold_filter(0.05),
            "Decoy": _make_threshold_filter(0),
            "Protein.Group": _CONTAMINANT_FILTER,
        },
        omits_undetected=True,
        sample_column="Run",
        channel_column="Channel",
    ),
    Layout(
        "a long table",
        required_columns=(_LONG_TABLE_SAMPLE_COLUMN, _LONG_TABLE_GENE_COLUMN),
        max_columns=50,
        id_column=_LONG_TABLE_GENE_COLUMN,
        quantities=_assign_scale(None, "value", "expression", "abundance", "intensity", "NPX") | _COUNTS_AND_RATES,
        sample_column=_LONG_TABLE_SAMPLE_COLUMN,
        view_column="view",
    ),
    # One file per sample.
    Layout(
        "salmon's output",
        required_columns=("Name", "EffectiveLength"),
        id_column="Name",
        quantities={"NumReads": "counts", "TPM": "linear"},
    ),
    Layout(
        "kallisto's output",
        required_columns=("target_id", "eff_length"),
        id_column="target_id",
        quantities={"est_counts": "counts", "tpm": "linear"},
    ),
    Layout(
        "RSEM's output",
        required_columns=("gene_id", "effective_length"),
        id_column="transcript_id|gene_id",
        quantities=_assign_scale("counts", "expected_count") | _assign_scale("linear", "TPM", "FPKM"),
    ),
    Layout(
        "STAR's gene counts",  # The GDC adds a header, and the columns of rates.
        required_columns=_STRAND_COLUMNS,
        id_column="gene_id",
        quantities=_assign_scale("counts", *_STRAND_COLUMNS)
        | _assign_scale("linear", "tpm_unstranded", "fpkm_unstranded", "fpkm_uq_unstranded"),
        implicit_header=("gene_id", *_STRAND_COLUMNS),
        first_row_pattern=rf"N_unmapped(\t{_VALUE_REGEX}){{3}}",
    ),
    Layout(
        "one sample with no header, as from HTSeq",
        quantities={"column 2": None},
        required_columns=("column 1 of 2",),
        implicit_header=("column 1 of 2", "column 2"),
        first_row_pattern=rf"[^\t]+\t{_VALUE_REGEX}",
    ),
    Layout(
        "HTSeq's counts with the genes' names",
        required_columns=("column 1 of 3",),
        id_column="column 1 of 3",
        quantities={"column 3": "counts"},
        implicit_header=("column 1 of 3", "gene_name", "column 3"),
        first_row_pattern=r"[^\t]*\d{4}[^\t]*\t([^\W\d][^\t]*)?\t\d+",
    ),
    Layout(
        "one sample's counts and rates",
        required_columns=("|".join(_RATE_COLUMNS), "|".join(_COUNT_COLUMNS)),
        quantities=_COUNTS_AND_RATES,
    ),
    Layout("one sample's rates", required_columns=("FPKM|RPKM", "TPM|Coverage"), quantities=_COUNTS_AND_RATES),
    replace(_METAPHLAN, name="a MetaPhlAn profile", quantities={"relative_abundance": None}),
    # Several columns per sample.
    replace(
        _MAXQUANT,
        name="a MaxQuant table of reporter ions",
        quantities=_assign_scale("linear", "Reporter intensity corrected {}", "Reporter intensity {}"),
        ignored_columns="Reporter intensity count {}",
        total_pattern=r"\d+",  # A channel without an experiment is the sum over the experiments.
    ),
    replace(
        _MAXQUANT_SILAC,
        required_columns=(*_MAXQUANT.required_columns, "Intensity L|Ratio H/L {}", "Intensity H|Ratio H/L {}"),
    ),
    replace(_MAXQUANT_SILAC, paired_columns=("Intensity {}", "Intensity L {}", "Intensity H {}")),
    _MAXQUANT,
    replace(
        _FRAGPIPE,
        name="a FragPipe table of sites",
        required_columns=("Index", "Protein ID", "Best Localization Probability"),
        id_column="Index",
    ),
    _FRAGPIPE,
    Layout(
        "an MZmine feature table",
        required_columns=("row ID", "row m/z"),
        id_column="row ID",
        quantities=_assign_scale("linear", "{} Peak area", "{} Peak height"),
        annotation_columns="row m/z|row retention time",
    ),
    Layout(
        "an MZmine feature table",
        id_column="id",
        quantities=_assign_scale("linear", "datafile {} area", "datafile {} height"),
        annotation_columns="mz|rt",
        omits_undetected=True,
    ),
    Layout(
        "a table of methylation signals",
        required_columns=(_METHYLATED_COLUMNS, _UNMETHYLATED_COLUMNS),
        id_column="ID_REF|TargetID",
        fraction=(_METHYLATED_COLUMNS, _UNMETHYLATED_COLUMNS),
        other_quantities={"{} AVG_Beta": "fractions"},
    ),
    Layout("a table of beta values", id_column="ID_REF|TargetID", quantities={"{} AVG_Beta": "fractions"}),
    Layout(
        "an Illumina table",
        id_column="ID_REF|PROBE_ID|ProbeID|TargetID",
        quantities=_assign_scale("linear", "{} AVG_Signal", "AVG_Signal {}"),
        annotation_columns="ILMN_GENE",
    ),
    Layout(
        "a table of counts and rates",
        required_columns=("{} TPM|{} FPKM|TPM {}|FPKM {}", "{} count|{} counts|count {}|counts {}|{} readcount"),
        quantities=_assign_scale("counts", "{} count", "{} counts", "count {}", "counts {}", "{} readcount")
        | _assign_scale("linear", "{} TPM", "{} FPKM", "TPM {}", "FPKM {}"),
    ),
    # One column per sample.
    _METAPHLAN,
    Layout(
        "a TMT-Integrator report",
        required_columns=("Index", "ReferenceIntensity|MaxPepProb"),
        id_column="Index",
        scale="linear",  # An option of the tool writes logs, which are recognized from their values.
        annotation_columns="NumberPSM|MaxPepProb|ReferenceIntensity|RefInt {}|RefDInt {}|Protein|ProteinID",
        row_filters={"Index": _CONTAMINANT_FILTER},
    ),
    Layout(
        "a DIA-NN matrix",
        required_columns=("Protein.Group",),
        id_column="Precursor.Id|Protein.Group",
        scale="linear",
        annotation_columns="Protein.Ids|Protein.Names|First.Protein.Description|Proteotypic|Precursor.Charge",
        row_filters={"Protein.Group": _CONTAMINANT_FILTER},
        omits_undetected=True,
    ),
    Layout(
        "a NanoString table",
        required_columns=(_CODE_CLASS_COLUMN, "Name|Probe Name|Gene Name"),
        id_column="Name|Probe Name|Gene Name",
        scale="counts",
        annotation_columns="Accession|NS Probe ID|% Samples above Threshold|Positive Flag|Avg Count"
        "|Min Count|Max Count|%CV|StdDev|Annotation|Analyte Type|Species Name|Target Sequence",
        row_filters={_CODE_CLASS_COLUMN: _make_prefix_filter("positive|negative|ligation|spike|binding|purification")},
        probe_set_column=_CODE_CLASS_COLUMN,
    ),
)
