"""`reach files`: putting a file where tools can take it, and getting one that a tool has made."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from reach_workers.cli.output import print_json, say
from reach_workers.errors import ReachError
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.client import Reach

app = typer.Typer(
    help="Upload a file for tools to take, or download one that they made.", no_args_is_help=True
)

Agent = Annotated[
    str | None, typer.Option(help="The agent that the file belongs to. With REACH_URL, REACH_KEY says so.")
]
User = Annotated[str | None, typer.Option(help="The user that the file belongs to.")]


@app.command()
def upload(
    path: Annotated[str, typer.Argument(metavar="PATH", help="The file, or - to read standard input.")],
    agent: Agent = None,
    user: User = None,
    name: Annotated[str | None, typer.Option(help="Its name, if not the one that it has here.")] = None,
    type: Annotated[str | None, typer.Option(help="Its media type, if its name does not say.")] = None,
) -> None:
    """Store a file for a day, and print its handle."""
    if path == "-" and not name:
        raise typer.BadParameter("Standard input has no name, so give --name.")
    with _client(agent) as reach:
        print_json(reach.upload(sys.stdin.buffer if path == "-" else path, name=name, type=type, user=user))


@app.command()
def download(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="The handle's `file`, which begins with file_.")
    ],
    to: Annotated[
        str, typer.Argument(metavar="TO", help="A path, a folder, or - for standard output.")
    ] = ".",
    agent: Agent = None,
    user: User = None,
) -> None:
    """Save a file. In a folder it keeps its name, and replaces nothing."""
    if to == "-" and sys.stdout.isatty():
        raise typer.BadParameter("A file could take control of the terminal. Give a path, or use a pipe.")
    with _client(agent) as reach:
        if saved := reach.download(file.strip(), sys.stdout.buffer if to == "-" else to, user=user):
            say(f"Saved {saved}.")


@contextmanager
def _client(agent: str | None) -> Iterator["Reach"]:
    from reach_workers.client import Reach

    if not agent and not Settings.load().get("URL"):
        raise typer.BadParameter("Give --agent, or set REACH_URL and REACH_KEY.")
    try:
        with Reach(agent=agent) as reach:
            yield reach
    except OSError as error:
        raise ReachError(f"Cannot use {error.filename or 'the file'}: {error.strerror}.") from None
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
