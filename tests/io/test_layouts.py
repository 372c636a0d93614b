"""Pipeline layouts. Every table in TABLES contains the genes A and B and the samples s1 and s2."""

import csv
import gzip
import io
import re
import zipfile

import numpy as np
import pandas as pd
import pytest

from hostfactor._errors import InputError
from hostfactor._io.metadata import parse_column
from hostfactor._io.reader import read_dataset
from tests.support.reading import assert_view_equal, get_genes

TABLES = {
    "Olink": "SampleID,SampleType,OlinkID,Assay,AssayType,LOD,NPX\ns1,SAMPLE,O1,A,assay,0,1.5\n"
    "s1,SAMPLE,O2,B,assay,0,2\ns1,SAMPLE,O3,Ext,ext_ctrl,0,9\ns2,SAMPLE,O2,B,assay,0,4\ns2,SAMPLE,O1,A,assay,0,3\n"
    "PC,PLATE_CONTROL,O1,A,assay,0,9\nPC,PLATE_CONTROL,O1,A,assay,0,8\n",
    "long": "gene,sample,group,expression\nA,s1,x,1.5\nA,s2,y,3\nB,s1,x,2\nB,s2,y,4\n",
    "DIA-NN report": "Run,Protein.Group,Precursor.Id,Q.Value,Precursor.Quantity,PG.MaxLFQ\ns1,A,p1,0.0001,7,1.5\n"
    "s1,A,p2,0.0001,8,1.5\ns1,B,p3,0,9,2\ns2,A,p1,0,9,3\ns2,B,p3,0,9,4\ns2,C,p4,0.04,9,9\n",
    "DIA-NN matrix": "Protein.Group,Protein.Names,Genes,N.Sequences,N.Proteotypic.Sequences,s1,s2\n"
    "A,A_HUMAN,a,9,8,1.5,3\nB,B_HUMAN,b,7,6,2,4\n",
    "MaxQuant": "Protein IDs,Peptides s1,Intensity,Intensity s1,Intensity s2,LFQ intensity s1,LFQ intensity s2,"
    "Reverse\nA,9,9,9,9,1.5,3,\nR,9,9,9,9,9,9,+\nB,9,9,9,9,2,4,\n",
    "FragPipe": "Protein,Protein ID,s1 Spectral Count,s2 Spectral Count,s1 Intensity,s2 Intensity,s1 MaxLFQ Intensity,"
    "s2 MaxLFQ Intensity\nsp|A,A,9,9,9,9,1.5,3\nsp|B,B,9,9,9,9,2,4\n",
    "FragPipe with razor intensities": "Protein,Protein ID,Combined Total Spectral Count,s1 Total Intensity,"
    "s1 Unique Intensity,s1 Razor Intensity,s2 Total Intensity,s2 Unique Intensity,s2 Razor Intensity\n"
    "sp|A,A,9,9,9,1.5,9,9,3\nsp|B,B,9,9,9,2,9,9,4\n",
    "FragPipe without MaxLFQ": "Protein ID,Combined Spectral Count,s1 Spectral Count,s2 Spectral Count,s1 Intensity,"
    "s2 Intensity,s1 Unique Intensity,s2 Unique Intensity\nA,9,9,9,1.5,3,9,9\nB,9,9,9,2,4,9,9\n",
    "FragPipe's sites": "Index,Protein ID,Best Localization Probability,s1 Localization Probability,"
    "s2 Localization Probability,s1 Intensity,s2 Intensity\nA,P,1,1,1,1.5,3\nB,P,1,1,1,2,4\n",
    "TMT-Integrator": "Index,NumberPSM,Gene,MaxPepProb,ReferenceIntensity,s1,s2\nA,9,a,1,9,1.5,3\nB,9,b,1,9,2,4\n",
    "MaxQuant's SILAC": "Protein IDs,Ratio H/L,Ratio H/L normalized,Ratio H/L count,Ratio H/L s1,"
    "Ratio H/L normalized s1,Ratio H/L count s1,Ratio H/L s2,Ratio H/L normalized s2,Ratio H/L count s2,Intensity,"
    "Intensity L,Intensity H,Intensity s1,Intensity L s1,Intensity H s1\nA,9,9,9,9,1.5,9,9,3,9,9,9,9,9,9,9\n"
    "B,9,9,9,9,2,9,9,4,9,9,9,9,9,9,9\n",
    "MaxQuant's multiplicities": "Protein IDs,Intensity,Intensity___1,Intensity___2,Intensity s1,Intensity s1___1,"
    "Intensity s1___2,Intensity s2___1,Intensity s2___2\nA,9,9,9,1.5,9,9,1,2\nB,9,9,9,2,9,9,4,\n",
    "MZmine's modular table": "id,mz,rt,area,datafile:s1:feature_state,datafile:s1:area,datafile:s1:height,"
    "datafile:s2:feature_state,datafile:s2:area,datafile:s2:height\nA,9,9,9,DETECTED,1.5,9,DETECTED,3,9\n"
    "B,9,9,9,DETECTED,2,9,ESTIMATED,4,9\n",
    "QuantStudio": "Well,Omit,Sample Name,Target Name,Task,CT,Ct Mean\n1,false,s1,A,UNKNOWN,1.25,9\n"
    "2,false,s1,A,UNKNOWN,1.75,9\n3,true,s1,A,UNKNOWN,9,9\n4,false,s1,B,UNKNOWN,2,9\n5,false,s2,A,UNKNOWN,3,9\n"
    "6,false,s2,B,UNKNOWN,4,9\n7,false,s2,B,UNKNOWN,Undetermined,9\n8,false,,B,NTC,9,9\n9,false,d1,B,STANDARD,9,9\n",
    "CFX": ",Well,Fluor,Target,Content,Sample,Cq,Cq Mean\n,A01,FAM,A,Unkn-01,s1,1.5,9\n,A02,FAM,B,Unkn-02,s1,2,9\n"
    ",A03,FAM,A,Unkn,s2,3,9\n,A04,FAM,B,Unkn,s2,4,9\n,A05,FAM,B,Pos Ctrl,pc,9,9\n,A06,FAM,,Unkn,,NaN,0\n",
    "GenomeStudio": "TargetID,ProbeID,AVG_Signal-s1,BEAD_STDERR-s1,AVG_Signal-s2,BEAD_STDERR-s2\na,A,1.5,9,3,9\n"
    "b,B,2,9,4,9\n",
    "nSolver": "Probe Name,Accession #,Class Name,Avg Count,%CV,s1,s2\nA,NM_1,Endogenous,9,9,1.5,3\n"
    "B,NM_2,Housekeeping,9,9,2,4\nPOS_A,E_1,Positive,9,9,9,9\n",
    "counts and rates": "gene_id,s1_count,s2_count,s1_FPKM,s2_FPKM\nA,1.5,3,9,9\nB,2,4,9,9\n",
    "DESeq2": "gene,baseMean,log2FoldChange,lfcSE,stat,pvalue,padj,s1,s2\nA,9,9,9,9,0,0,1.5,3\nB,9,9,9,9,0,0,2,4\n",
    "edgeR": "gene,s1,s2,logFC,logCPM,F,PValue,FDR\nA,1.5,3,9,9,9,0,0\nB,2,4,9,9,9,0,0\n",
    "limma": "gene,logFC,AveExpr,t,P.Value,adj.P.Val,B,s1,s2\nA,9,9,9,0,0,9,1.5,3\nB,9,9,9,0,0,9,2,4\n",
    "contrasts": "gene,Unique peptides,s1,s2,a_vs_b.padj,mean_a\nA,9,1.5,3,0,9\nB,9,2,4,0,9\n",
    "units under the names": "Hybridization REF,s1,s2\ngene_id,normalized_count,normalized_count\nA,1.5,3\nB,2,4\n",
    "ids last": "Detection Pval,s1,Detection Pval,s2,ID_REF\n0.1,1.5,0,3,A\n0.2,2,0,4,B\n",
    "sorted in pandas": ",gene,s1,s2\n70,A,1.5,3\n12,B,2,4\n",
    "classes before the ids": "panel,marker,s1,s2\ncore,A,1.5,3\ncore,B,2,4\n",
}


def rewrite_csv(text, **options):
    stream = io.StringIO()
    csv.writer(stream, **options).writerows(csv.reader(io.StringIO(text)))
    return stream.getvalue()


def make_zip_archive(files):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def convert_to_parquet(text):
    return pd.read_csv(io.StringIO(text)).to_parquet(index=False)


def convert_to_excel(text):
    pytest.importorskip("python_calamine")
    stream = io.BytesIO()
    pd.read_csv(io.StringIO(text)).to_excel(stream, index=False)
    return stream.getvalue()


def convert_to_titled_utf16(text):
    return ("Results\n\n" + rewrite_csv(text, quoting=csv.QUOTE_ALL)).encode("utf-16")


def convert_header_to_r_names(text):
    header, rows = text.split("\n", 1)
    return re.sub(r"[ %#/:-]", ".", header) + "\n" + rows


CONVERTERS = {
    "tabs": lambda text: rewrite_csv(text, delimiter="\t"),
    "quoted UTF-16 under a title": convert_to_titled_utf16,
    "decimal commas": lambda text: re.sub(r"(?<=\d)\.(?=\d)", ",", rewrite_csv(text, delimiter=";")),
    "R's names": convert_header_to_r_names,
    "zip": lambda text: make_zip_archive({"a/table.csv": text, "__MACOSX/._table.csv": "x", "README": "x"}),
    "Parquet": convert_to_parquet,
    "Excel": convert_to_excel,
}


@pytest.mark.parametrize("file_format", CONVERTERS)
@pytest.mark.parametrize("layout", TABLES)
def test_every_layout_in_every_format(write_file, layout, file_format):
    content = CONVERTERS[file_format](TABLES[layout])
    dataset = read_dataset(write_file(content), genes_in="rows")
    assert_view_equal(dataset, sample_ids=["s1", "s2"], genes=["A", "B"], values=[[1.5, 2], [3, 4]])


def test_long_table_contains_metadata_and_may_lack_a_value(write_file):
    dataset = read_dataset(write_file(TABLES["long"].replace("B,s2,y,4\n", "")))
    assert_view_equal(dataset, values=[[1.5, 2], [3, np.nan]])
    assert parse_column(dataset, "group") == ["x", "y"]


def test_layer_selects_a_quantity_or_a_view(write_file):
    assert_view_equal(read_dataset(write_file(TABLES["MaxQuant"]), layer="intensity"), values=[[9, 9], [9, 9]])
    path = write_file("sample,feature,view,value\ns1,A,rna,1\ns1,A,protein,2\n")
    assert_view_equal(read_dataset(path, layer="protein"), values=[[2]])
    with pytest.raises(InputError, match=r"several views. Choose one of 'rna', 'protein'"):
        read_dataset(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLES["long"] + "A,s1,x,7\n", "lines 2, 6: the sample 's1' has several values for 'A'"),
        (TABLES["MaxQuant's multiplicities"].replace("___", "_"), "columns that end in ___1"),
        ("marker,tube,level\nA,s1,1\nA,s2,2\nB,s1,3\nB,s2,4\n", "long form"),
        ("gene,baseMean,log2FoldChange,lfcSE,stat,pvalue,padj\nA,9,9,9,9,0,0\n", "no column of expression values"),
        (make_zip_archive({"a.csv": TABLES["edgeR"], "b.csv": TABLES["limma"]}), "'a.csv', 'b.csv'. Pass one table"),
        (gzip.compress(b"BAM\x01"), "aligned reads.*featureCounts"),
        ("LFQ intensity s1,LFQ intensity s2\n1,2\n", "no column of ids"),
        ("A\t1.305\nB\t617\nC\t2.759\n", "'1.305' may have a decimal or thousands"),
        ("A\t#DIV/0!\nB\t617\nC\t5\n", "line 1.*'#DIV/0!' is not a number"),
        ("gene,s1,s2\n" + "Endogenous,1,2\nPositive,3,4\n" * 15, "only the names 'Endogenous', 'Positive'"),
        ("<!DOCTYPE html>\n", "a web page"),
        ("%%MatrixMarket matrix coordinate integer general\n", "Matrix Market.*features.tsv"),
    ],
)
def test_unreadable_content_raises_with_its_cause(write_file, content, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write_file(content))


@pytest.fixture
def log_expression():
    rng = np.random.default_rng(0)
    values = rng.normal(8, 2, (60, 1)) + rng.normal(0, 0.4, (60, 6))
    genes = pd.Index([f"G{index}" for index in range(60)], name="gene")
    return pd.DataFrame(values, index=genes, columns=[f"s{index}" for index in range(6)])


def test_column_with_unknown_name_is_a_sample_only_if_it_resembles_one(write_file, log_expression):
    noise = np.random.default_rng(1).random(60)
    table = log_expression.assign(
        score=noise, size=1000 * log_expression["s0"], extra=log_expression["s1"] + noise, s9=noise
    )
    path = write_file(table.to_csv())
    assert read_dataset(path).get_sample_ids() == [*log_expression, "extra", "s9"]
    metadata_path = write_file("sample,y\ns0,a\ns1,b\ns2,a\nscore,b\n", "metadata.csv")
    assert read_dataset(path, metadata_path).get_sample_ids() == [*log_expression, "score", "extra", "s9"]


def test_wide_table_may_have_the_column_names_of_a_long_table(write_file, log_expression):
    table = log_expression.T.rename_axis("sample").assign(gene="knockout", value=range(6))
    assert get_genes(read_dataset(write_file(table.to_csv()))) == [*log_expression.index, "value"]


def test_clinical_columns_after_the_genes_are_metadata(write_file, log_expression):
    table = log_expression.T.rename_axis("sample")
    dataset = read_dataset(write_file(table.assign(PVALB=1, Weight=70, days_ill=range(6)).to_csv()))
    assert get_genes(dataset) == [*log_expression.index, "PVALB"]
    assert parse_column(dataset, "days_ill") == list("012345")


@pytest.mark.parametrize("header", ["Run,Protein.Group,Precursor.Quantity", "SampleID,OlinkID,LOD"])
def test_long_report_without_its_quantity_is_refused(tmp_path, header):
    (tmp_path / "report.csv").write_text(f"{header}\nS1,P1,5\nS1,P2,6\nS2,P1,7\nS2,P2,8\n")
    with pytest.raises(InputError, match=r"has none of the columns '(PG\.MaxLFQ|NPX)'"):
        read_dataset(tmp_path / "report.csv")
