"""The list of commands, in the order of `reach --help`."""

import typer

from reach_workers.cli import (
    access,
    add,
    audit,
    calls,
    check,
    connections,
    demo,
    files,
    init,
    install,
    logs,
    memory,
    replay,
    report,
    run,
    serve,
    status,
    teams,
)

app = typer.Typer(
    help="Governed tool calls for AI agents. New here? Try `reach demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # loading rich would double the time that `--help` takes
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

for command in (
    demo.demo,
    init.init,
    add.add,
    install.install,
    check.check,
    serve.up,
    access.console,
    calls.call,
    run.run,
    logs.logs,
    calls.tools,
    calls.chat,
    status.status,
    report.report,
    replay.replay,
    status.health,
    status.pause,
    status.resume,
    status.adopt,
    serve.worker,
    serve.keeper,
    serve.gateway,
    serve.mcp,
):
    app.command()(command)

app.add_typer(access.keys_app, name="keys")
app.add_typer(access.approvals_app, name="approvals")
app.add_typer(files.app, name="files")
app.add_typer(connections.app, name="connections")
app.add_typer(memory.app, name="memory")
app.add_typer(status.limits_app, name="limits")
app.add_typer(audit.app, name="audit")
app.add_typer(teams.app, name="teams")
