"""`reach add`."""

from typing import Annotated

import typer

from reach_workers.settings import Settings


def add(
    source: Annotated[
        str,
        typer.Argument(
            metavar="[FILE|URL]",
            help="An OpenAPI document, or an MCP client's JSON. Without it, standard input is read.",
            show_default=False,
        ),
    ] = "-",
    name: Annotated[str | None, typer.Option(help="The upstream's name, which starts its tools'.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="SERVER", help="Add only this MCP server. Repeatable.")
    ] = None,
    base_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Where the API is, in place of the document's server.")
    ] = None,
) -> None:
    """Add an API or MCP servers to the registry, and show what to grant."""
    from reach_workers.cli.add.adding import add_upstreams

    if not add_upstreams(Settings.load(), source, name, only or [], base_url):
        raise typer.Exit(1)
