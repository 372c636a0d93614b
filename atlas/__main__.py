"""Rebuild the blood atlas, and print its networks.

python -m atlas ../shared/data/sets
python -m atlas ../shared/data/sets --exclude tb_gse19439 lupus_gse65391 --out atlas.npz
"""

import argparse
from pathlib import Path

from atlas.build import build_blood_atlas
from hostfactor._errors import InputError
from hostfactor._model.blood_atlas import write_atlas_file
from hostfactor.bundled import BLOOD_ATLAS_PATH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, help="the directory that has one subdirectory per cohort")
    parser.add_argument("--exclude", nargs="+", default=[], help="cohorts to omit, with all that share their people")
    parser.add_argument("--out", type=Path, help="the file to write; by default the bundled atlas is replaced")
    parser.add_argument("--cache", type=Path, help="a directory in which to keep the cohorts' summaries between builds")
    arguments = parser.parse_args()
    if arguments.exclude and arguments.out is None:
        parser.error("--exclude needs --out, because the bundled atlas is built from all cohorts.")
    path = arguments.out or BLOOD_ATLAS_PATH
    try:
        blood_atlas = build_blood_atlas(arguments.data_directory, arguments.exclude, arguments.cache)
        write_atlas_file(blood_atlas, path)
    except InputError as error:
        parser.error(str(error))
    for label, markers in zip(blood_atlas.atlas.labels, blood_atlas.markers, strict=True):
        print(label.id, label.name, label.kind, ",".join(markers), sep="\t")
    n_networks, n_genes = blood_atlas.atlas.loadings.shape
    print(f"Wrote {n_networks} networks over {n_genes:,} genes, from {len(blood_atlas.cohorts)} cohorts, to {path}.")


if __name__ == "__main__":
    main()
