"""Enrichment of Entrez ids, Ensembl ids and rodent genes, through the bundled identifier tables."""

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorModel
from hostfactor._data.gene_ids import GeneIdentity, identify_genes
from hostfactor.bundled import GENE_IDS_DIRECTORY
from hostfactor.interpretation import find_networks
from hostfactor.interpretation._gene_sets import load_bundled_sets

HUMAN_IDS = pd.read_csv(GENE_IDS_DIRECTORY / "human_ids.tsv.gz", sep="\t", dtype=str)
ORTHOLOGS = pd.read_csv(GENE_IDS_DIRECTORY / "orthologs.tsv.gz", sep="\t", dtype=str)


def get_ids_by_human_symbol(species, id_type):
    if species == "human":
        table = HUMAN_IDS.assign(human_symbol=HUMAN_IDS["symbol"])
    else:
        table = ORTHOLOGS[ORTHOLOGS["species"] == species]
    table = table.dropna(subset=id_type).drop_duplicates("human_symbol").set_index("human_symbol")
    return table[id_type].str.split("|").str[0]


@pytest.fixture(scope="module")
def expression():
    """Generate one factor on the Hallmark interferon genes, among other Hallmark genes."""
    hallmark = load_bundled_sets()[0]
    members = hallmark.members[hallmark.names.index("interferon alpha response")]
    other_genes = sorted({gene for genes in hallmark.members for gene in genes} - set(members))
    genes = [*members, *other_genes[::8]]
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(60, len(genes)))
    signal = 2 * np.outer(rng.normal(size=60), np.isin(genes, members))
    return pd.DataFrame(noise + signal, columns=genes)


@pytest.mark.parametrize("id_type", ["symbol", "entrez", "ensembl"])
@pytest.mark.parametrize("species", ["human", "mouse", "rat"])
def test_every_id_type_gives_the_same_network_name(expression, species, id_type):
    version_suffix = ".7" if id_type == "ensembl" else ""
    ids = get_ids_by_human_symbol(species, id_type) + version_suffix
    X = expression.loc[:, expression.columns.isin(ids.index)].rename(columns=ids)
    networks = find_networks(FactorModel(atlas=None).fit(X))
    assert networks.summary["name"].iloc[0] == "interferon alpha response up"
    assert networks.terms["coverage"].iloc[0] > 0.9
    assert ("IRF7" if species == "human" else "Irf7") in networks.genes["symbol"].tolist()


def test_user_sets_may_contain_ensembl_ids(expression, tmp_path):
    X = expression.rename(columns=get_ids_by_human_symbol("human", "ensembl"))
    (tmp_path / "sets.gmt").write_text("\t".join(["set", "na", *X.columns[:60]]))
    assert find_networks(FactorModel().fit(X), tmp_path / "sets.gmt").terms["overlap"].tolist() == [60]


def test_previous_symbols_and_orthologs_map_to_the_current_human_symbol():
    identities = identify_genes(["IL8", "TP53", "ACTB", "Trp53", "GAPDH"])
    assert identities["IL8"] == GeneIdentity("IL8", "CXCL8")
    assert identities["Trp53"] == GeneIdentity("Trp53", "TP53")
    assert "IL8" not in identify_genes(["IL8", "CXCL8", "ACTB"])


def test_row_numbers_and_yeast_genes_are_not_identified_as_human_genes():
    assert identify_genes([str(number) for number in range(1, 4000)]) == {}
    assert identify_genes(["CDC2", "YAL001C", "YAL002W", "GAL4"]) == {}
