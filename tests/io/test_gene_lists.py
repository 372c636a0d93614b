import pandas as pd
import pytest

from hostfactor._io.gene_lists import read_gene_list
from hostfactor._io.gene_sets import read_gene_sets
from hostfactor._io.signatures import read_signatures


@pytest.mark.parametrize("header", ["", "gene\n", "Gene IDs\n", "SYMBOL\n", "id\n"])
def test_genes_that_resemble_a_header_are_kept(tmp_path, header):
    (tmp_path / "genes.txt").write_text(f"{header}IDS\nS\nIds\nGBP5\n")
    assert read_gene_list(tmp_path / "genes.txt") == ["IDS", "S", "Ids", "GBP5"]


@pytest.mark.parametrize("other_line", ["", "C\tna\tGBP5\n"])
def test_accession_that_gmt_sets_share_is_not_their_id(write_file, other_line):
    (sets,) = read_gene_sets([write_file(f"A\tPMID:26907218\tGBP5\nB\tPMID:26907218\tKLF2\n{other_line}")])
    assert sets.terms[:2] == sets.names[:2] == ["A", "B"]


def test_gmt_description_does_not_hide_the_direction_of_a_signature(write_file):
    (signature,) = read_signatures(write_file("TB_UP\tPMID:1\tGBP5\nTB_DN\tPMID:2\tKLF2\n", "sets.gmt"))
    assert (signature.name, signature.weights) == ("TB", {"GBP5": 1, "KLF2": -1})


@pytest.mark.parametrize("genes", [[7157, 2597, None], [" 7157", "2597 ", None], [b"7157", b"2597", None]])
def test_genes_of_a_signature_frame_are_formatted_as_in_a_file(genes):
    (signature,) = read_signatures(pd.DataFrame({"gene": genes, "weight": [1, 2, None]}))
    assert signature.weights == {"7157": 1, "2597": 2}
