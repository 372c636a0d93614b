"""The command-line reference, which is generated from the help of each command."""

import html

import typer
from typer.core import TyperArgument, TyperCommand, TyperOption

from hostfactor.cli.app import app


def format_parameter(parameter: TyperArgument | TyperOption) -> str:
    """Format an argument or an option as a table row, with its syntax and its help."""
    flags = [] if isinstance(parameter, TyperArgument) else [*parameter.opts, *parameter.secondary_opts]
    syntax = f"{' / '.join(flags)} {parameter.metavar or ''}".strip()
    # Rich markup escapes an opening bracket with a backslash.
    syntax = syntax.replace("\\[", "[")
    syntax = syntax.replace(" +", "\N{NO-BREAK SPACE}+")
    description = html.escape(parameter.help or "", quote=False).replace("*", r"\*").replace("|", r"\|")
    default = parameter.show_default if isinstance(parameter.show_default, str) else parameter.default
    if parameter.required:
        description += " Required."
    elif parameter.show_default and default not in (None, "", False):
        description += f" Default: `{default}`."
    return f"| `{syntax}` | {description} |"


def format_command(name: str, command: TyperCommand) -> list[str]:
    """Format a command as Markdown lines, with a table for each panel of its help."""
    panels: dict[str, list[str]] = {}
    usage = ["hostfactor", name]
    for parameter in command.params:
        if isinstance(parameter, TyperArgument):
            usage.append(parameter.metavar)
            panels.setdefault("Arguments", []).append(format_parameter(parameter))
        elif not parameter.hidden:
            panels.setdefault(str(parameter.rich_help_panel or "Options"), []).append(format_parameter(parameter))
    lines = [f"## `{name}`", "", command.help or "", "", f"    {' '.join(usage)} [OPTIONS]", ""]
    for title, rows in panels.items():
        lines += [f"| {title} | |", "|---|---|", *rows, ""]
    return lines


def format_reference() -> list[str]:
    """Format all commands as Markdown lines."""
    commands = typer.main.get_command(app).commands
    return [line for name, command in commands.items() for line in format_command(name, command)]
