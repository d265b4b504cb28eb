"""`arc completion`."""

import click
from click.shell_completion import get_completion_class

from arc.cli import main


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def command(shell: str) -> None:
    """Print the script that completes arc's commands and options.

    \b
    bash:  eval "$(arc completion bash)"
    zsh:   eval "$(arc completion zsh)"
    fish:  arc completion fish | source
    """
    completion = get_completion_class(shell)
    assert completion is not None
    click.echo(completion(main, {}, "arc", "_ARC_COMPLETE").source())
