"""Sample ids that are found through the sample metadata, or that differ between views."""

import numpy as np
import pandas as pd
import pytest

from hostfactor._data.gene_ids import map_to_human_symbols, match_genes
from hostfactor._data.sample_ids import derive_sample_name, match_samples
from hostfactor._io.metadata import parse_column
from hostfactor._io.reader import read_dataset
from hostfactor.cli._inputs import read_cohorts
from hostfactor.cli._options import FileOptions
from tests.support.reading import assert_view_equal


@pytest.mark.parametrize("id_name", ["code", "label", "lab no"])
@pytest.mark.parametrize("sample_ids", [["R1", "R2", "R3"], ["101", "102", "103"]])
def test_ids_in_a_later_column_are_found_and_earlier_columns_are_metadata(write_file, id_name, sample_ids):
    rows = [f"{index},7,10 ng,{name},{index},1,2,3,4\n" for index, name in enumerate(sample_ids)]
    path = write_file(f"sequence,freezer,input,{id_name},plate,A,B,C,D\n" + "".join(rows))
    metadata = "patient,tube_id,y\n" + "".join(f"p{name},{name},y{name}\n" for name in reversed(sample_ids))
    dataset = read_dataset(path, write_file(metadata, "metadata.csv"))
    assert_view_equal(dataset, sample_ids=sample_ids, genes=list("ABCD"), values=[[1, 2, 3, 4]] * 3)
    assert parse_column(dataset, "y") == [f"y{name}" for name in sample_ids]
    assert parse_column(dataset, "freezer") == ["7"] * 3


def test_counts_that_equal_numeric_ids_are_not_ids(write_file):
    path = write_file("gene,X1,X2,X3,X4\nA,1,2,3,4\nB,2,3,4,1\nC,3,4,1,2\n")
    dataset = read_dataset(path, write_file("sample,y\n1,a\n2,b\n3,a\n4,b\n", "metadata.csv"))
    assert dataset.get_sample_ids() == ["X1", "X2", "X3", "X4"]


def test_genes_before_a_last_column_of_ids_are_kept(write_file):
    path = write_file("gene1,gene2,gene3,sample,titer\n1,2,3,s1,9\n4,5,6,s2,9\n")
    dataset = read_dataset(path, write_file("sample,y\ns1,a\ns2,b\n", "metadata.csv"))
    assert dataset.views[0].genes[-3:] == ["gene2", "gene3", "titer"]


def test_long_table_with_unknown_names_is_pivoted_by_the_metadata(write_file):
    path = write_file("marker,tube,level\nA,s1,1\nA,s2,2\nB,s1,3\nB,s2,4\n")
    dataset = read_dataset(path, write_file("sample,y\ns1,a\ns2,b\n", "metadata.csv"))
    assert_view_equal(dataset, sample_ids=["s1", "s2"], genes=["A", "B"], values=[[1, 3], [2, 4]])


def test_views_pair_through_their_own_id_columns(write_file):
    metadata = "patient,rna,protein,dna,y\np1,R1,X2,D1,a\np2,R2,X1,D1,b\np3,,X3,D3,c\np4,R4,,D4,d\n"
    protein = write_file("gene,X1 Area,X2 Area,X3 Area,X1 Height,X2 Height,X3 Height\nB,2,1,3,9,9,9\n", "protein.csv")
    dna = write_file("gene,D4,D3,D1\nC,4,3,1\n", "dna.csv")
    options = FileOptions(
        samples=[write_file(metadata, "metadata.csv")],
        view=[f"protein={protein}", f"dna={dna}"],
        layer=["protein=Area"],
    )
    (dataset,) = read_cohorts([write_file("gene,R1,R2,R4\nA,1,2,4\n")], options, ["y"]).values()
    assert dataset.get_sample_ids() == ["R1", "R2", "R4", "X3"]
    assert parse_column(dataset, "y") == list("abdc")
    values = np.hstack([view.load_values() for view in dataset.views])
    np.testing.assert_array_equal(values, [[1, 1, 1], [2, 2, 1], [4, np.nan, 4], [np.nan, 3, 3]])


def test_tcga_aliquots_pair_by_vial_then_by_sample_and_never_across_tissues():
    rna = ["0001-01B-11R-A1-07", "0001-01A-11R-A1-07", "0002-01A-11R-A1-07", "0003-11A-01R-A1-07"]
    dna = ["0001-01A-21D-A2-05", "0002-01B-11D-A2-05", "0003-01A-11D-A2-05"]
    barcodes = [[f"TCGA-A1-{suffix}" for suffix in suffixes] for suffixes in (rna, dna)]
    assert match_samples(*barcodes).tolist() == [-1, 0, 1, -1]


@pytest.mark.parametrize(
    "ending", ["mirnaseq.mirnas.quantification.txt", "methylation_array.sesame.level3betas.txt.gz"]
)
def test_gdc_file_endings_are_not_part_of_a_sample_name(ending):
    assert derive_sample_name(f"download/2187a134-28ab.{ending}") == "2187a134-28ab"


def test_nanostring_suffix_is_ignored_in_gene_names():
    assert map_to_human_symbols(["B2M|0", "hsa-miR-21-5p|0.02"]) == ["B2M", "hsa-miR-21-5p|0.02"]
    assert match_genes(["hsa-miR-21-5p", "B2M", "A2M"], ["B2M|0", "hsa-miR-21-5p|0.02", "A2M|2"]).tolist() == [1, 0, -1]


@pytest.mark.filterwarnings("ignore")
def test_mudata_in_zarr_has_a_view_per_modality(tmp_path):
    mudata = pytest.importorskip("mudata")
    anndata = pytest.importorskip("anndata")
    tables = {name: pd.DataFrame(np.eye(2), ["s1", "s2"], [f"{name}1", f"{name}2"]) for name in ("rna", "protein")}
    mudata.MuData({name: anndata.AnnData(table) for name, table in tables.items()}).write_zarr(tmp_path / "data.zarr")
    (dataset,) = read_cohorts([tmp_path / "data.zarr"], FileOptions(), []).values()
    assert {view.name: view.genes for view in dataset.views} == {name: list(tables[name]) for name in tables}
