"""Tables with several columns per sample, several samples per file, or features that nest or share an id."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostfactor._errors import InputError
from hostfactor._io.metadata import parse_column
from hostfactor._io.quantity_grid import detect_quantity_grid
from hostfactor._io.reader import read_dataset
from tests.support.reading import assert_view_equal, get_genes, get_values

SAMPLE_IDS = ["ctrl_1", "ctrl_2", "case_1", "case_2"]


@pytest.fixture
def write_table(write_file):
    """Return a function that writes 40 genes with the given column names. Only `unlike` columns have other values."""

    def write_columns(names, unlike=()):
        rng = np.random.default_rng(0)
        values = rng.normal(8, 2, (40, 1)) + rng.normal(0, 0.2, (40, len(names)))
        table = pd.DataFrame(values, pd.Index([f"G{index}" for index in range(40)], name="gene"), names)
        table[list(unlike)] = rng.random((40, len(unlike)))
        return write_file(table.round(2).to_csv())

    return write_columns


@pytest.fixture
def write_metadata(write_file):
    return lambda sample_ids: write_file("sample,y\n" + "".join(f"{name},x\n" for name in sample_ids), "metadata.csv")


@pytest.mark.parametrize(
    ("template", "quantities"),
    [
        ("{sample} {quantity}", ["Area", "Height"]),
        ("{sample}.{quantity}", ["ref", "alt"]),
        ("{sample}{quantity}", ["Area", "Width"]),
        ("{sample} ({quantity})", ["RT", "area", "SNR"]),
        ("{quantity}_{sample}", ["spliced", "unspliced"]),
        ("{quantity}: {sample}", ["Abundance", "Abundances (Normalized)", "Abundances Count"]),
        ("{sample} {quantity}", ["Intensity", "Unique Intensity", "Total Intensity"]),
        ("{sample} {quantity}", ["Total Area", "Unique Area", "Total Count", "Unique Count"]),
    ],
)
def test_grid_of_named_quantities_needs_a_layer(write_table, template, quantities):
    path = write_table([template.format(sample=name, quantity=value) for name in SAMPLE_IDS for value in quantities])
    with pytest.raises(InputError, match=r"several quantities for each sample.*--layer") as error:
        read_dataset(path)
    assert all(repr(quantity) in str(error.value) for quantity in quantities)
    expected = pd.read_csv(path, index_col=0).to_numpy().T[1 :: len(quantities)]
    assert_view_equal(read_dataset(path, layer=quantities[1]), sample_ids=SAMPLE_IDS, values=expected)


def test_grid_of_unknown_words_is_recognized_from_the_metadata_or_the_values(write_table, write_metadata):
    names = [f"{sample_id}_{word}" for sample_id in SAMPLE_IDS for word in ("foo", "bar")]
    assert read_dataset(write_table(names)).get_sample_ids() == names
    with pytest.raises(InputError, match="quantities for each sample: 'foo', 'bar'"):
        read_dataset(write_table(names), write_metadata(SAMPLE_IDS))
    with pytest.raises(InputError, match="quantities for each sample: 'foo', 'bar'"):
        read_dataset(write_table(names, unlike=names[1::2]))


@pytest.mark.parametrize(
    "names",
    [
        ["P1_pre", "P1_post", "P2_pre", "P2_post"],
        ["P1_pre_count", "P1_post_count", "P2_pre_count", "P2_post_count"],
        ["P1_norm", "P1_tum", "P2_norm", "P2_tum"],
        ["light_1", "light_2", "dark_1", "dark_2"],
        ["CT_a", "CT_b", "KO_a", "KO_b"],
        ["WT_M", "WT_F", "KO_M", "KO_F"],
        ["WT", "WT_IFN", "KO", "KO_IFN"],
    ],
)
def test_paired_samples_are_not_quantities(write_table, names):
    assert read_dataset(write_table(names)).get_sample_ids() == names


def test_metadata_that_list_full_names_declare_samples_or_choose_the_quantity(write_table, write_metadata):
    names = [f"{sample_id}_{word}" for sample_id in SAMPLE_IDS for word in ("raw", "norm")]
    assert read_dataset(write_table(names), write_metadata(names)).get_sample_ids() == names
    assert read_dataset(write_table(names), write_metadata(names[1::2])).get_sample_ids() == names[1::2]


def test_common_affix_is_removed_to_match_the_metadata(write_table, write_metadata):
    path = write_table([f"{sample_id} Peak intensity" for sample_id in SAMPLE_IDS])
    assert read_dataset(path, write_metadata(SAMPLE_IDS)).get_sample_ids() == SAMPLE_IDS


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(["A1", "A2", "B1", "A1_T0", "A1_T1", "B1_T0", "7", "12"]), min_size=2, max_size=8, unique=True
    ),
    st.sampled_from(["{0} {1}", "{0}.{1}", "{1}_{0}"]),
    st.randoms(),
)
def test_grid_is_found_in_any_column_order(sample_ids, template, random):
    pairs = [(sample_id, quantity) for sample_id in sample_ids for quantity in ("Area", "Height")]
    random.shuffle(pairs)
    grid = detect_quantity_grid([template.format(*pair) for pair in pairs], known_ids=[], layer=None)
    assert [(grid.sample_by_index[quantity][index], quantity) for index, (_, quantity) in enumerate(pairs)] == pairs


@pytest.mark.parametrize("template", ["{0} {1}", "{1} {0}"])
def test_grid_is_found_among_many_samples(template):
    names = [template.format(f"S{index}", quantity) for quantity in ("Area", "Height") for index in range(500)]
    assert len(detect_quantity_grid(names, known_ids=[], layer=None).sample_ids) == 500


def test_files_of_one_sample_with_several_quantities_need_a_layer(write_file):
    paths = [write_file(f"compound,Area,Height\nA,{number},9\nB,2,9\n", f"s{number}.csv") for number in (1, 2)]
    with pytest.raises(InputError, match="quantities for each sample: 'Area', 'Height'"):
        read_dataset(paths)
    assert_view_equal(read_dataset(paths, layer="area"), sample_ids=["s1", "s2"], values=[[1, 2], [2, 2]])


@pytest.mark.parametrize(
    ("unmethylated", "methylated"), [(".Signal_A", ".Signal_B"), (" Unmethylated Signal", " Methylated signal")]
)
def test_methylation_signals_become_beta_values(write_file, unmethylated, methylated):
    header = f"ID_REF,s1{unmethylated},s1{methylated},Detection Pval,s2{methylated},s2{unmethylated}\n"
    dataset = read_dataset(write_file(header + "A,300,100,0,50,50\nB,0,0,1,80,-5\n"))
    assert_view_equal(dataset, sample_ids=["s1", "s2"], values=[[0.25, np.nan], [0.5, 1]])
    assert dataset.views[0].scale == "fractions"


def test_reporter_ion_totals_are_not_samples(write_file):
    channels = ["1", "2", "1 plexA", "2 plexA"]
    names = [f"Reporter intensity {kind}{channel}" for kind in ("corrected ", "", "count ") for channel in channels]
    path = write_file(f"Protein IDs,{','.join(names)},Intensity plexA\nA,{','.join(map(str, range(13)))}\n")
    assert_view_equal(read_dataset(path), sample_ids=["1 plexA", "2 plexA"], values=[[2], [3]])
    assert_view_equal(read_dataset(path, layer="Reporter intensity"), values=[[6], [7]])


@pytest.mark.parametrize("totals", ["Intensity L,Intensity H", "Score,Peptides"])
def test_silac_channels_need_a_layer_or_metadata(write_file, write_metadata, totals):
    path = write_file(f"Protein IDs,{totals},Intensity s1,Intensity L s1,Intensity H s1\nA,9,9,3,1,2\n")
    with pytest.raises(InputError, match="'Intensity', 'Intensity L', 'Intensity H'"):
        read_dataset(path)
    assert_view_equal(read_dataset(path, layer="Intensity H"), sample_ids=["s1"], values=[[2]])
    assert_view_equal(read_dataset(path, write_metadata(["Intensity L s1", "Intensity H s1"])), values=[[1], [2]])


def test_experiments_named_like_silac_channels_are_samples(write_file):
    path = write_file("Protein IDs,Intensity,Intensity L_1,Intensity H_1\nA,3,1,2\n")
    assert read_dataset(path).get_sample_ids() == ["L_1", "H_1"]


@pytest.mark.parametrize(
    "content",
    [
        "Proteins,Positions within proteins,Amino acid,Intensity s1,Intensity s2\nP1;P9,15;3,S,1,2\nP1,20,T,3,4\n",
        "Protein,Residue,Site,s1,s2\nP1,S,15,1,2\nP1,T,20,3,4\n",
        "gene,phosphosite,s1,s2\nP1,S15,1,2\nP1,T20,3,4\n",
    ],
)
def test_sites_of_one_protein_are_separate_features(write_file, content):
    dataset = read_dataset(write_file(content), genes_in="rows")
    assert_view_equal(dataset, genes=["P1_S15", "P1_T20"], values=[[1, 3], [2, 4]])
    one_site = write_file(content.rpartition("\nP1,")[0] + "\n")
    assert get_genes(read_dataset(one_site, known_genes=get_genes(dataset), genes_in="rows")) == ["P1_S15"]


def test_genomic_positions_are_not_sites(write_file):
    path = write_file("gene,chr,position,s1,s2\nA,chr1,15,1,2\nA,chr1,20,3,4\nB,chr2,9,5,6\n")
    assert get_genes(read_dataset(path)) == ["A", "A", "B"]


def test_channels_of_a_run_are_samples_and_match_two_metadata_columns(write_file):
    rows = "r1,0,A,1\nr1,4,A,2\nr1,,B,9\nr1,4,B,3\n"
    path = write_file("Run,Channel,Protein.Group,PG.MaxLFQ\n" + rows)
    dataset = read_dataset(path, write_file("run,label,y\nr1,4,b\nr1,0,a\n", "metadata.csv"))
    assert_view_equal(dataset, sample_ids=["r1_0", "r1_4"], values=[[1, 0], [2, 3]])
    assert parse_column(dataset, "y") == ["a", "b"]


LINEAGES = "k__B,100,100\nk__B|g__X,60,30\nk__B|g__Y,40,70\nk__B|g__X|s__a,50,30\nk__B|g__X|s__b,10,0\n"
LINEAGES += "k__B|g__Y|s__c,40,70\nk__B|g__Y|s__c|t__SGB1,40,70\n"


@pytest.mark.parametrize("separator", ["|", ";", "."])
@pytest.mark.parametrize("corner", ["clade_name", "feature"])
def test_one_of_nested_ranks_is_read(write_file, corner, separator):
    path = write_file(f"{corner},s1,s2\n" + LINEAGES.replace("|", separator))
    dataset = read_dataset(path)
    assert_view_equal(dataset, values=[[50, 10, 40], [30, 0, 70]])
    assert dataset.views[0].scale == "shares"
    genera = read_dataset(path, layer="genus")
    assert_view_equal(genera, values=[[60, 40], [30, 70]])
    assert get_genes(read_dataset(path, known_genes=get_genes(genera))) == get_genes(genera)


def test_profiles_of_one_sample_each_may_list_different_taxa(write_file):
    header = (
        "#mpa_v30\n#SampleID\tMetaphlan_Analysis\n#clade_name\tNCBI_tax_id\trelative_abundance\tadditional_species\n"
    )
    paths = [
        write_file(f"{header}k__B\t2\t100.0\t\nk__B|s__a\t2|5\t70.0\t\nk__B|s__{name}\t2|6\t30.0\t\n", f"{name}.txt")
        for name in "bc"
    ]
    assert_view_equal(read_dataset(paths), sample_ids=["b", "c"], values=[[70, 30, 0], [70, 0, 30]])


def test_pathway_totals_are_read_without_their_taxa(write_file):
    path = write_file("feature,s1,s2\nPWY-1,5,6\nPWY-1|g__X.s__a,3,4\nPWY-1|unclassified,2,2\n")
    assert get_genes(read_dataset(path)) == ["PWY-1"]


@pytest.mark.parametrize(
    "rows", ["P1,1,2\nP1;P2,5,6\nP3,1,2\nP3;P4,7,8\n", "k__B,1,0\nk__B;g__X,50,60\nk__B;g__X;s__a,70,90\n"]
)
def test_ids_that_extend_others_are_kept_unless_their_values_nest(write_file, rows):
    assert get_values(read_dataset(write_file("feature,s1,s2\n" + rows))).shape == (2, rows.count("\n"))
