"""`reach memory`: adding documents from files, and managing the entries that agents can search."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reach_workers.cli.common import project_settings, short_path
from reach_workers.cli.output import AsJson, counted, print_json, print_table, say
from reach_workers.errors import ReachError
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.memory.long_term import Memory
    from reach_workers.store.memory import Condition, MemoryEntry


DEFAULT_COLLECTION = "documents"
_LEFT_OUT = {
    "removed": "Removed, as the file is gone",
    "skipped": "Skipped, as not text or Markdown",
    "empty": "Empty, so memory holds nothing of it",
}

app = typer.Typer(help="Add documents to memory; list, restore and remove entries.", no_args_is_help=True)

Shared = Annotated[str | None, typer.Option(help="This collection, for the agents that read it.")]
Agent = Annotated[str | None, typer.Option(help="This agent's memory.")]
User = Annotated[str | None, typer.Option(help="With --agent: what it keeps for this user.")]
_NAME = typer.Argument(metavar="NAME", help="An entry's id, or a document or folder as it is listed.")
MAX_DOCUMENT_BYTES = 2 << 20
_MARKDOWN = (".md", ".markdown", ".mdx")
_READABLE = (*_MARKDOWN, ".txt", ".text", ".rst")


@app.command()
def add(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Text or Markdown files, or folders.")
    ],
    shared: Shared = None,
    agent: Agent = None,
    user: User = None,
    as_json: AsJson = False,
) -> None:
    """Take in documents, by default to the collection `documents`. Adding again replaces."""
    settings = project_settings()
    shared = DEFAULT_COLLECTION if (shared, agent, user) == (None, None, None) else shared
    space = (_spaces(shared, agent, user) or [])[0]
    found = [find_documents(path) for path in paths]
    # All are read first, so that one bad file changes nothing.
    documents = {source_of(each, settings): read_passages(each) for files, _ in found for each in files}
    count = sum(map(len, documents.values()))
    with _opened(settings) as memory, _progress_bar("Adding", count) as advance:
        for source, passages in documents.items():
            memory.add_document(space, source, passages, advance)
        removed = _remove_vanished(memory, space, paths, settings)
    skipped = [source_of(each, settings) for _, others in found for each in others]
    empty = [source for source, passages in documents.items() if not passages]
    left_out = {"removed": removed, "skipped": skipped, "empty": empty}
    if as_json:
        print_json({"documents": list(documents), "passages": count} | left_out)
    else:
        say(f"Added {counted(len(documents), 'document')} as {counted(count, 'passage')}.")
        _advise(left_out, shared)


def _advise(left_out: dict[str, list[str]], shared: str | None) -> None:
    for kind, sources in left_out.items():
        if sources:
            more = f" and {len(sources) - 10:,} more" if len(sources) > 10 else ""
            say(f"{_LEFT_OUT[kind]}: {', '.join(sources[:10])}{more}")
    if shared:
        say(f"An agent finds them with the scope memory.search and `reads_memory: [{shared}]`.")


@app.command("list")
def list_entries(
    name: Annotated[str | None, _NAME] = None,
    shared: Shared = None,
    agent: Agent = None,
    user: User = None,
    archived: Annotated[bool, typer.Option("--archived", help="List the archive.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000, help="The most entries to show.")] = 200,
    as_json: AsJson = False,
) -> None:
    """Show notes and passages."""
    from reach_workers.store.memory import LIVE

    which = _chosen(name, shared, agent, user) & (~LIVE if archived else LIVE)
    with _opened(project_settings()) as memory:
        entries = [_record(each) for each in memory.entries.read(which, limit + 1)]
    if as_json:
        print_json(entries[:limit])
    elif entries:
        print_table(("ID", "WHOSE", "SOURCE", "USED (UTC)", "TEXT"), map(_row, entries[:limit]))
    else:
        say("There are no such entries.")
    if len(entries) > limit:
        say("There are more: raise --limit.", stderr=True)


@app.command()
def restore(
    name: Annotated[str | None, _NAME] = None,
    shared: Shared = None,
    agent: Agent = None,
    user: User = None,
    everything: Annotated[bool, typer.Option("--all", help="Instead of a NAME.")] = False,
    as_json: AsJson = False,
) -> None:
    """Bring entries back from the archive."""
    if (name is None) != everything:
        raise typer.BadParameter("Give either a NAME or --all.")
    with _opened(project_settings()) as memory:
        count = memory.entries.restore(_chosen(name, shared, agent, user))
    _report("restored", count, as_json, "The archive has no such entry. See `reach memory list --archived`.")


@app.command()
def forget(
    name: Annotated[str, _NAME],
    shared: Shared = None,
    agent: Agent = None,
    user: User = None,
    as_json: AsJson = False,
) -> None:
    """Delete entries for good, archived ones too."""
    with _opened(project_settings()) as memory:
        count = memory.entries.delete(_chosen(name, shared, agent, user))
    _report("forgotten", count, as_json, "There is no such entry. See `reach memory list`.")


@app.command()
def reindex(as_json: AsJson = False) -> None:
    """After a change of embedding model, embed every entry now rather than a few with each search."""
    count = 0
    with _opened(project_settings()) as memory, _progress_bar("Embedding", None) as advance:
        while done := memory.reindex():
            advance(done)
            count += done
    _report("embedded", count, as_json)


def _spaces(shared: str | None, agent: str | None, user: str | None) -> list[str] | None:
    """The memory spaces that the options select, or None for all. `add` writes to the first."""
    from reach_workers.catalog.memory import COLLECTION
    from reach_workers.catalog.teams import TEAM_NAME
    from reach_workers.memory import spaces

    if "" in (shared, agent, user):  # an unset shell variable must not widen who reads a document
        raise typer.BadParameter("--shared, --agent and --user cannot be empty.")
    if (shared and agent) or (user and not agent):
        raise typer.BadParameter("Give --shared, or --agent with or without --user.")
    if shared and not re.fullmatch(f"(?:{TEAM_NAME}/)?{COLLECTION}", shared):
        raise typer.BadParameter("A collection's name has up to 64 letters, digits, '_', '.' and '-'.")
    if agent:
        return (
            [spaces.private(agent, user)] if user else [spaces.of_agent(agent), spaces.private(agent, None)]
        )
    return [spaces.shared(shared)] if shared else None


def _chosen(name: str | None, shared: str | None, agent: str | None, user: str | None) -> "Condition":
    from reach_workers.store.memory import entries_in

    if name is not None and not name.strip("/"):
        raise typer.BadParameter("NAME cannot be empty.")
    return entries_in(_spaces(shared, agent, user), name and name.removeprefix("./"))


def _remove_vanished(memory: "Memory", space: str, paths: list[Path], settings: Settings) -> list[str]:
    from reach_workers.store.memory import entries_in

    folders = {path.resolve() for path in paths if path.is_dir()}
    files = {source: settings.root / source for source in memory.entries.sources(entries_in([space]))}
    gone = [source for source, file in files.items() if folders & set(file.parents) and not file.exists()]
    for source in gone:
        memory.entries.replace_document(space, source, [])
    return sorted(gone)


def _opened(settings: Settings) -> "closing[Memory]":
    from reach_workers.memory.long_term import Memory

    return closing(Memory(settings))


@contextmanager
def _progress_bar(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        task = progress.add_task(title, total=total)
        yield lambda count: progress.advance(task, count)


def _report(what: str, count: int, as_json: bool, if_none: str = "") -> None:
    if if_none and not count:
        raise ReachError(if_none)
    if as_json:
        print_json({what: count})
    else:
        say(f"Entries {what}: {count:,}.")


def _record(entry: "MemoryEntry") -> dict[str, Any]:
    from reach_workers.memory.spaces import described
    from reach_workers.store.tables import iso_time

    times = {name: iso_time(getattr(entry, name)) for name in ("created_at", "used_at", "archived_at")}
    return {"id": entry.id, **described(entry.space), "source": entry.source, "text": entry.text, **times}


def _row(entry: dict[str, Any]) -> list[object]:
    whose = ", ".join(f"{key} {entry[key]}" for key in ("shared", "agent", "user") if key in entry)
    text = entry["text"] if len(entry["text"]) <= 80 else f"{entry['text'][:79]}…"
    return [entry["id"], whose, entry["source"], entry["used_at"][:10], text]


def source_of(path: Path, settings: Settings) -> str:
    """A document's name in memory, which is the same however its path was typed."""
    return short_path(path.resolve(), settings).as_posix().encode(errors="backslashreplace").decode()


def find_documents(path: Path) -> tuple[list[Path], list[Path]]:
    """The files to read, and the files of other kinds that the folder holds."""
    if not path.exists():
        raise ReachError(f"There is no file or folder {path}.")
    files = sorted(_walk(path)) if path.is_dir() else [path]
    documents = [each for each in files if each.suffix.lower() in _READABLE and each.is_file()]
    if not documents:
        raise ReachError(f"{path} has no text or Markdown to add. These are read: {', '.join(_READABLE)}.")
    return documents, sorted(set(files) - set(documents))


def _walk(top: Path) -> Iterator[Path]:
    """Skips hidden files and links, whose contents were probably not meant for a model."""

    def fail(error: OSError) -> None:
        raise ReachError(f"Cannot read {error.filename}: {error.strerror}.")

    for folder, folders, names in os.walk(top, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(folder, name) for name in names if not name.startswith((".", "~$")))
        yield from (each for each in paths if not each.is_symlink())


def read_passages(path: Path) -> list[str]:
    from reach_workers.memory.documents import passages

    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise ReachError(f"{path} is larger than {MAX_DOCUMENT_BYTES >> 20} MiB. Split it.")
        text = path.read_text("utf-8-sig")
    except UnicodeError:
        raise ReachError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise ReachError(f"Cannot read {path}: {error.strerror}.") from None
    if "\0" in text:
        raise ReachError(f"{path} holds a NUL character, so it is damaged or not UTF-8 text.")
    return passages(text, markdown=path.suffix.lower() in _MARKDOWN)
