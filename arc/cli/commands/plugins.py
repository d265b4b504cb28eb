"""`arc plugins`."""

from typing import Any

import click

from arc.cli.output import print_json, print_table
from arc.plugins.discovery import failures, plugins
from arc.types.errors import ArcError


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects, one for each plugin.")
def command(as_json: bool) -> None:
    """List the installed plugins, with the model types and flags that each adds.

    Exits with status 1 if one of them failed to load.
    """
    report = describe_plugins()
    if as_json:
        print_json(report)
    else:
        rows = [["PLUGIN", "PACKAGE", "VERSION", "MODEL TYPES", "FLAGS"]]
        for plugin in report:
            added = [" ".join(plugin[key]) or "-" for key in ("model_types", "flags")]
            rows.append([plugin["name"], plugin["package"], plugin["version"], *added])
        print_table(rows)
    if problems := failures():
        raise ArcError("; ".join(problems))


def describe_plugins() -> list[dict[str, Any]]:
    return [
        {
            "name": plugin.name,
            "package": package.name if (package := plugin.entry_point.dist) else None,
            "version": package.version if package else None,
            "model_types": [name for family in plugin.families for name in family.model_types],
            "flags": [flag.name for flag in plugin.flags],
            "error": plugin.error,
        }
        for plugin in plugins()
    ]
