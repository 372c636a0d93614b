"""Check the blood atlas: its replication, its names, the cell scores, and the comparison of fits.

    python -m benchmarks.blood_atlas DATA [--parts replication names cells compare]

DATA holds `sets` and `priors`. Every atlas is rebuilt without the cohorts that it is tested on.
"""

import argparse
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from atlas.build import DEFAULT_CACHE_DIRECTORY, build_blood_atlas, load_summaries
from atlas.cohorts import compute_symbol_logs, select_cohorts
from atlas.networks import measure_coherence
from benchmarks.datasets import read_cohort
from hostfactor import FactorModel
from hostfactor._data.view import View
from hostfactor._model.blood_atlas import CELL_TYPE_KIND, load_bundled_atlas
from hostfactor.interpretation import compare_networks
from hostfactor.interpretation._cell_types import LEUKOCYTE_TYPES, MARKERS, score_view

N_FOLDS = 3
# The metadata columns whose sum is each measured fraction.
MEASURED_FRACTIONS = {
    "cells_sdy420": {
        "monocyte": "monocytes",
        "b_cell": "b_cells",
        "plasma_cell": "plasma_cells",
        "cd4_t_cell": "cd4_pos_t_cells",
        "cd8_t_cell": "cd8_pos_t_cells",
        "nk_cell": "nk_cells",
    },
    "cells_abis_gse107011": {
        "neutrophil": "neutrophils_ld",
        "monocyte": "monocytes",
        "b_cell": "b_cells",
        "plasma_cell": "plasmablasts",
        "cd4_t_cell": "t_cd4_naive t_cd4_memory",
        "cd8_t_cell": "t_cd8_naive t_cd8_memory",
        "nk_cell": "nk",
    },
    "cells_gse20300": {"neutrophil": "neutrophils", "monocyte": "monocytes", "lymphocyte": "lymphocytes"},
    "lupus_gse65391": {
        "neutrophil": "neutrophil_percent",
        "monocyte": "monocyte_percent",
        "lymphocyte": "lymphocyte_percent",
    },
}
TEXTBOOK_MARKERS = {
    "neutrophil": "FCGR3B CSF3R CXCR2",
    "monocyte": "CD14 VCAN FCN1 CSF1R",
    "b_cell": "CD19 MS4A1 CD79A",
    "plasma_cell": "JCHAIN MZB1 TNFRSF17",
    "cd4_t_cell": "CD4 IL7R CD40LG",
    "cd8_t_cell": "CD8A CD8B GZMK",
    "nk_cell": "KLRF1 NCAM1 NCR1 KLRD1",
    "lymphocyte": "CD3D CD3E CD2 CD79A",
}
# The regular expression of the gene sets that annotate MultiPLIER's latent variables for each cell type.
MULTIPLIER_ANNOTATIONS = {
    "neutrophil": "Neutrophil",
    "monocyte": "Monocyte|MONO",
    "b_cell": "Bcell|B cells|BCELL",
    "plasma_cell": "Plasma",
    "cd4_t_cell": "CD4",
    "cd8_t_cell": "CD8",
    "nk_cell": "NK",
    "lymphocyte": "T cells|Tcell|TCELL",
}
MULTIPLIER_PENALTY = 241.132
COMPARED_COHORTS = ("lupus_1", "lupus_3", "covid_gse172114", "sepsis_gse13904", "tb_gse37250", "rsv_gse155925")
MODULE_MARKERS = {
    "interferon": "IFIT1 IFI44L RSAD2 ISG15 OAS3",
    "platelets": "ITGA2B PPBP GP9 MYL9 TREML1",
    "granules": "DEFA4 ELANE CEACAM8 LTF CTSG",
    "B cells": "CD19 CD79A MS4A1 FCRLA VPREB3",
}


def check_replication(data):
    """Rebuild without each third of the cohorts, and measure every network's coherence in that third."""
    table = select_cohorts()
    units = table["people"].fillna(table["directory"])
    ordered_units = units[table.sort_values("platform", kind="stable").index].unique()
    folds = units.map({unit: index % N_FOLDS for index, unit in enumerate(ordered_units)})
    bundled = load_bundled_atlas().atlas
    coherence = {}
    null_coherence = []
    for fold in range(N_FOLDS):
        held_out = table[folds == fold]
        atlas = build_blood_atlas(data / "sets", held_out.index.tolist()).atlas
        summaries = load_summaries(data / "sets", held_out.to_dict("records"), DEFAULT_CACHE_DIRECTORY)
        gene_weights = np.sqrt(atlas.gene_statistics.coverage)
        values = measure_coherence(summaries, pd.Index(atlas.genes), atlas.loadings, gene_weights)
        decoys = np.random.default_rng(fold).permutation(atlas.loadings, axis=1)
        with_decoys = measure_coherence(
            summaries, pd.Index(atlas.genes), np.vstack([atlas.loadings, decoys]), gene_weights
        )
        null_coherence += with_decoys.median()[len(decoys) :].tolist()
        coherence[fold] = values.median().set_axis([label.id for label in atlas.labels])
    networks = pd.DataFrame([vars(label) for label in bundled.labels]).set_index("id")
    coherence = pd.DataFrame(coherence).reindex(networks.index)
    networks["recurrence"] = coherence.notna().mean(axis=1)
    networks["held_out_coherence"] = coherence.mean(axis=1)
    print(networks.round(2).to_string())
    print(networks.groupby("kind")[["recurrence", "held_out_coherence"]].agg(["size", "mean", "min"]).round(2))
    print(f"Decoys with permuted genes: mean {np.mean(null_coherence):.2f}, at most {max(null_coherence):.2f}.")


def check_names(data):
    """Print the sorted cells that express each cell type's markers most, relative to each gene's maximum."""
    blood_atlas = load_bundled_atlas()
    marker_lists = {
        label.name: markers
        for label, markers in zip(blood_atlas.atlas.labels, blood_atlas.markers, strict=True)
        if label.kind == CELL_TYPE_KIND
    }
    marker_lists |= {f"score {name}": markers.split() for name, markers in MARKERS.items()}
    columns = {}
    for file_name in ("cells_hpa_ntpm", "cells_abis_rnaseq"):
        profiles = pd.read_csv(data / "priors" / f"{file_name}.tsv.gz", sep="\t", index_col=0)
        profiles = profiles.drop(columns="total PBMC", errors="ignore").groupby(level=0).max()
        relative = profiles.div(profiles.max(axis=1), axis=0)
        means = {name: relative.reindex(markers).mean().dropna() for name, markers in marker_lists.items()}
        columns[file_name] = {name: f"{mean.idxmax()} {mean.max():.2f}" for name, mean in means.items() if len(mean)}
    print(pd.DataFrame(columns).to_string())


def check_cell_scores(data):
    """Correlate the scores and their peers with the measured fractions."""
    blood_atlas = build_blood_atlas(data / "sets", list(MEASURED_FRACTIONS))
    multiplier = pd.read_csv(data / "priors" / "multiplier_z.tsv.gz", sep="\t", index_col=0)
    annotations = pd.read_csv(data / "priors" / "multiplier_annotations.tsv.gz", sep="\t")
    rng = np.random.default_rng(0)
    records = []
    for cohort, fraction_columns in MEASURED_FRACTIONS.items():
        view = read_cohort(data / "sets" / cohort).views[0]
        logs = compute_symbol_logs(view)
        metadata = pd.read_csv(data / "sets" / cohort / "samples.tsv", sep="\t", index_col=0).loc[logs.index]
        standardized = (logs - logs.mean()) / logs.std()
        latent = project_onto_multiplier(standardized, multiplier)
        scores = score_view(view, blood_atlas).scores
        subsets = [logs.loc[:, rng.random(logs.shape[1]) < 0.3] for _ in range(4)]
        subset_scores = [
            score_view(View(subset.to_numpy(), list(subset), list(subset.index)), blood_atlas, "log").scores
            for subset in subsets
        ]
        fractions = {
            name: metadata[columns.split()].sum(axis=1, skipna=False) for name, columns in fraction_columns.items()
        }
        for name, fraction in fractions.items():
            textbook = standardized.reindex(columns=TEXTBOOK_MARKERS[name].split()).sum(axis=1)
            annotated = annotations[annotations["pathway"].str.contains(MULTIPLIER_ANNOTATIONS[name])]
            candidates = latent[annotated.sort_values("p")["lv"].unique()[:5]]
            rival = {"cd8_t_cell": "nk_cell", "nk_cell": "cd8_t_cell"}.get(name)
            records.append(
                {
                    "cell_type": name,
                    "cohort": cohort,
                    "hostfactor": correlate(scores[name], fraction),
                    "textbook": correlate(textbook, fraction),
                    "multiplier": correlate(candidates.iloc[:, 0], fraction),
                    "multiplier_best_of_5": max(correlate(column, fraction) for _, column in candidates.items()),
                    "30%_of_genes": pd.Series([correlate(table[name], fraction) for table in subset_scores]).mean(),
                    "other_cytotoxic": correlate(scores[name], fractions[rival]) if rival else np.nan,
                }
            )
    table = pd.DataFrame(records).set_index(["cell_type", "cohort"]).sort_index()
    print(table.round(2).to_string())
    print(table.groupby("cell_type").mean().round(2).to_string())
    print("mean:", table.mean().round(3).to_dict())
    print("leukocyte types:", table.loc[list(LEUKOCYTE_TYPES)].mean().round(3).to_dict())


def project_onto_multiplier(standardized, loadings):
    values = standardized.reindex(columns=loadings.index, fill_value=0).to_numpy()
    matrix = loadings.to_numpy()
    gram = matrix.T @ matrix + MULTIPLIER_PENALTY * np.eye(matrix.shape[1])
    return pd.DataFrame(np.linalg.solve(gram, (values @ matrix).T).T, standardized.index, loadings.columns)


def correlate(scores, fractions):
    return scores.corr(fractions, method="spearman")


def check_comparison(data):
    """Count the pairs of fits that match each module's factors, and the matches after one fit's genes are permuted."""
    atlas = build_blood_atlas(data / "sets", COMPARED_COHORTS).atlas
    logs = {name: compute_symbol_logs(read_cohort(data / "sets" / name).views[0]) for name in COMPARED_COHORTS}
    rng = np.random.default_rng(0)
    for description, prior in {"without an atlas": None, "with the atlas": atlas}.items():
        models = {name: FactorModel(scale="log", atlas=prior).fit(values) for name, values in logs.items()}
        table = compare_networks(models)
        print(f"{description}: {(table['n_models'] > 1).sum()} shared networks")
        for module, markers in MODULE_MARKERS.items():
            rows = []
            for name, model in models.items():
                loadings = pd.DataFrame(model.components_, model.get_feature_names_out(), model.feature_names_in_)
                factor = loadings.reindex(columns=markers.split()).mean(axis=1).abs().idxmax()
                rows.append(table.index[table[f"factor:{name}"] == factor][0])
            pairs = [first == second for first, second in combinations(rows, 2)]
            print(f"  {module}: {sum(pairs)} of {len(pairs)} pairs of cohorts")
    permuted = {
        name: FactorModel(scale="log", atlas=None).fit(values.set_axis(rng.permutation(values.columns), axis=1))
        for name, values in logs.items()
    }
    print(f"with permuted gene names: {(compare_networks(permuted)['n_models'] > 1).sum()} shared networks")


PARTS = {
    "replication": check_replication,
    "names": check_names,
    "cells": check_cell_scores,
    "compare": check_comparison,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments.data)
