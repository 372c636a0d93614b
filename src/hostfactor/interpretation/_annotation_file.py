"""The file in which a results directory keeps its `Annotation`. Its keys are a released format."""

import json
import os
from pathlib import Path

from hostfactor._io.files import translate_read_errors
from hostfactor._io.gene_sets import GeneSets
from hostfactor._model.serialization import MODEL_FILE_NAME
from hostfactor.interpretation._gene_sets import Annotation

ANNOTATION_FILE = "annotation.json"


def save_annotation(path: Path, annotation: Annotation) -> None:
    """Write the user's gene sets, the gene symbols and the network rule as JSON."""
    user_sets = [
        {"source": sets.source, "terms": sets.terms, "names": sets.names, "members": sets.members}
        for sets in annotation.user_sets
    ]
    content = {
        "own_sets": user_sets,
        "use_bundled": annotation.use_bundled,
        "symbols": annotation.symbols,
        "rule": annotation.rule,
    }
    path.write_text(json.dumps(content, separators=(",", ":")), encoding="utf-8")


def load_model_annotation(source: object) -> Annotation:
    """Load the annotation of a results directory or of its model file. Any other `source` has the default."""
    if not isinstance(source, str | os.PathLike):
        return Annotation()
    path = Path(source)
    return load_annotation(path.parent if path.name == MODEL_FILE_NAME else path)


def load_annotation(directory: Path) -> Annotation:
    """Load the annotation of the last report in `directory`, or return the default if there was none."""
    path = directory / ANNOTATION_FILE
    if not path.exists():
        return Annotation()
    with translate_read_errors(path, "a result of hostfactor"):
        content = json.loads(path.read_bytes())
        return Annotation(
            user_sets=[GeneSets(**sets) for sets in content["own_sets"]],
            use_bundled=content["use_bundled"],
            symbols=content["symbols"],
            rule=content["rule"],
        )
