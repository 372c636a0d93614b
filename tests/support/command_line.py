"""Run the command line in the test's process, and read its result files."""

import json
from pathlib import Path

import pandas as pd
from typer.testing import CliRunner

from hostfactor.cli.app import app


def run_command(command, exit_code=0):
    """Run `command`, which is split at whitespace, and assert its exit code."""
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def read_tsv(path):
    return pd.read_csv(path, sep="\t", index_col=0)


def read_text(path):
    return Path(path).read_text(encoding="utf-8")


def read_json(path):
    return json.loads(read_text(path))
