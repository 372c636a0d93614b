"""Sets of files with one sample each, and 10x Genomics' directories."""

import gzip
import shutil

import pytest

from hostfactor._errors import InputError
from hostfactor._io.metadata import parse_column
from hostfactor._io.reader import read_dataset
from tests.support.reading import assert_view_equal, get_genes, get_values

# Templates for the content of a file, with the counts of the genes A and B, by the template for its name.
TEMPLATES = {
    "{}/quant.sf": "Name\tLength\tEffectiveLength\tTPM\tNumReads\nA\t9\t9\t9\t{}\nB\t9\t9\t9\t{}\n",
    "{}/salmon/quant.sf.gz": "Name\tLength\tEffectiveLength\tTPM\tNumReads\nA\t9\t9\t9\t{}\nB\t9\t9\t9\t{}\n",
    "{}/abundance.tsv": "target_id\tlength\teff_length\test_counts\ttpm\nA\t9\t9\t{}\t9\nB\t9\t9\t{}\t9\n",
    "{}.genes.results": "gene_id\ttranscript_id(s)\tlength\teffective_length\texpected_count\tTPM\tFPKM\n"
    "A\tt1,t2\t9\t9\t{}\t9\t9\nB\tt3\t9\t9\t{}\t9\t9\n",
    "{}.isoforms.results": "transcript_id\tgene_id\tlength\teffective_length\texpected_count\tTPM\tFPKM\tIsoPct\n"
    "A\tg\t9\t9\t{}\t9\t9\t9\nB\tg\t9\t9\t{}\t9\t9\t9\n",
    "{}_ReadsPerGene.out.tab": "N_unmapped\t9\t9\t9\nN_noFeature\t9\t9\t9\nA\t{}\t9\t9\nB\t{}\t9\t9\n",
    "{}.htseq.txt.gz": "A\t{}\nB\t{}\n__no_feature\t9\n",
    "{}.tsv": "gene\tcount\nA\t{}\nB\t{}\n",
    "{}_counts.txt": "Gene ID\tStrand\tCoverage\tFPKM\tTPM\nA\t+\t9\t9\t{}\nB\t-\t9\t9\t{}\n",
    "{}.RCC": "<Header>\n</Header>\n<Sample_Attributes>\nID,\n</Sample_Attributes>\n<Code_Summary>\n"
    "CodeClass,Name,Accession,Count\nEndogenous,A,x,{}\nNegative,NEG_A,x,9\nEndogenous,B,x,{}\n</Code_Summary>\n",
}


def write_files(directory, contents):
    """Write files from their texts by relative path, and return their paths."""
    paths = [directory / name for name in contents]
    for path, text in zip(paths, contents.values(), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return paths


@pytest.mark.parametrize("name", TEMPLATES)
def test_files_directory_and_archive_give_the_same_dataset(tmp_path, name):
    directory = tmp_path / "results"
    template = TEMPLATES[name]
    paths = write_files(directory, {name.format("s1"): template.format(1, 2), name.format("s2"): template.format(3, 4)})
    (metadata_path,) = write_files(directory, {"samples.tsv": "sample\ty\ns2\tb\ns1\ta\n"})
    write_files(directory, {"s1/logs/run.log": "done", "README.txt": "Counts"})
    for expression in (paths, directory):
        dataset = read_dataset(expression, metadata_path)
        assert_view_equal(dataset, sample_ids=["s1", "s2"], genes=["A", "B"], values=[[1, 2], [3, 4]])
        assert parse_column(dataset, "y") == ["a", "b"]
    metadata_path.unlink()
    assert_view_equal(read_dataset(shutil.make_archive(directory, "zip", directory)), values=[[1, 2], [3, 4]])


def test_gene_files_take_precedence_over_transcript_files_and_are_joined_by_name(tmp_path):
    gene_template = TEMPLATES["{}.genes.results"]
    isoforms = TEMPLATES["{}.isoforms.results"].format(9, 9)
    header, first_row, second_row = gene_template.format(3, 4).splitlines(keepends=True)
    contents = {
        "s1.genes.results": gene_template.format(1, 2),
        "s2.genes.results": header + second_row + first_row,
        "s1.isoforms.results": isoforms,
        "s2.isoforms.results": isoforms,
    }
    write_files(tmp_path, contents)
    assert_view_equal(read_dataset(tmp_path), values=[[1, 2], [3, 4]])


@pytest.mark.parametrize("column", ["File ID", "File Name"])
def test_gdc_metadata_matches_by_directory_or_file_name(tmp_path, column):
    text = "gene_id\tunstranded\tstranded_first\tstranded_second\nA\t1\t9\t9\n"
    suffix = ".rna_seq.augmented_star_gene_counts.tsv"
    write_files(tmp_path / "gdc", {f"id1/aa{suffix}": text, f"id2/bb{suffix}": text})
    ids = ["id1", "id2"] if column == "File ID" else [f"aa{suffix}", f"bb{suffix}"]
    (metadata_path,) = write_files(tmp_path, {"metadata.tsv": f"{column}\ty\n{ids[1]}\tb\n{ids[0]}\ta\n"})
    assert parse_column(read_dataset(tmp_path / "gdc", metadata_path), "y") == ["a", "b"]


@pytest.mark.parametrize(
    ("second_content", "message"),
    [
        ("A\t3\n", r"s2\.txt has 1 genes and .*s1\.txt has 2; they differ in 'B'"),
        ("", r"s2\.txt is empty"),
        ("gene\ta\tb\nA\t1\t2\n", "must contain one sample each"),
        (TEMPLATES["{}_counts.txt"].format(3, 4), "different quantities"),
    ],
)
def test_inconsistent_file_raises_instead_of_being_skipped(tmp_path, second_content, message):
    write_files(tmp_path, {"s1.txt": "A\t1\nB\t2\n", "s2.txt": second_content})
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path)


def test_10x_with_a_file_prefix_and_antibodies(tmp_path):
    contents = {
        "GSM1_matrix.mtx.gz": "%%MatrixMarket matrix coordinate integer general\n2 2 2\n1 2 5\n2 1 7\n",
        "GSM1_features.tsv.gz": "CD3\tCD3\tAntibody Capture\nENSG1\tA\tGene Expression\n",
        "GSM1_barcodes.tsv.gz": "c1\nc2\n",
    }
    matrix_path = write_files(tmp_path, contents)[0]
    (view,) = read_dataset(matrix_path).views
    assert view.genes == ["A"]
    assert view.values.format == "csr"
    assert view.values.toarray().tolist() == [[7], [0]]
    assert get_genes(read_dataset(matrix_path, known_genes=["ENSG1"])) == ["ENSG1"]
    assert get_values(read_dataset(matrix_path, layer="Antibody Capture")).toarray().tolist() == [[0], [5]]


@pytest.mark.parametrize(("name", "is_listed"), [("{}.genes.results", False), ("{}.tsv", True)])
def test_samples_named_like_checksum_files_are_read(tmp_path, name, is_listed):
    sample_ids = ["MD4", "MD5", "MD51"]
    contents = {name.format(sample_id): TEMPLATES[name].format(1, 2) for sample_id in sample_ids}
    write_files(tmp_path / "results", contents | {"md5sum.tsv": "checksums"})
    (metadata_path,) = write_files(tmp_path, {"samples.tsv": "sample\ty\nMD4\ta\nMD5\tb\nMD51\tb\n"})
    assert read_dataset(tmp_path / "results", metadata_path if is_listed else None).get_sample_ids() == sample_ids
