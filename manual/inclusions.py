"""A Markdown extension that replaces marker comments with generated text."""

from pathlib import Path
from typing import Any

from markdown import Extension, Markdown
from markdown.preprocessors import Preprocessor

from manual.command_line import format_reference

CHANGELOG_PATH = Path(__file__).parents[1] / "CHANGELOG.md"
# The preprocessors that stash HTML comments and code blocks have lower priorities.
PREPROCESSOR_PRIORITY = 40


def read_changelog() -> list[str]:
    """Read the lines of the changelog after its title, with its links made relative to `docs`."""
    text = CHANGELOG_PATH.read_text(encoding="utf-8")
    return text.replace("](docs/", "](").splitlines()[1:]


GENERATORS_BY_MARKER = {
    "<!-- The site lists each command's options here. -->": format_reference,
    "<!-- The site includes the changelog here. -->": read_changelog,
}


class InclusionPreprocessor(Preprocessor):
    """Replaces each line that is a marker with the lines that its generator returns."""

    def run(self, lines: list[str]) -> list[str]:
        expanded_lines = []
        for line in lines:
            expanded_lines += GENERATORS_BY_MARKER[line]() if line in GENERATORS_BY_MARKER else [line]
        return expanded_lines


class InclusionExtension(Extension):
    """Registers `InclusionPreprocessor`."""

    def extendMarkdown(self, md: Markdown) -> None:
        md.preprocessors.register(InclusionPreprocessor(md), "inclusions", PREPROCESSOR_PRIORITY)


def makeExtension(**config: Any) -> Extension:
    return InclusionExtension(**config)
