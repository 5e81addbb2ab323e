import click

from retold.cli.output import progress, warn


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH...]")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="Any free one if it is 0.")
@click.option(
    "--token",
    envvar="RETOLD_TOKEN",
    show_envvar=True,
    help="Your own, so that links outlive a restart. By default it is random.",
)
@click.option("--open", "launch", is_flag=True, help="Open the viewer in your browser.")
def serve(paths: tuple[str, ...], port: int | None, token: str | None, launch: bool) -> None:
    """Browse sessions in a local viewer, and follow those that are running.

    It serves the chat API and its live streams too, with the token as their key.

    \b
    Examples:
      retold serve --open
      retold serve logs/ --port 8000
    """
    import secrets
    from pathlib import Path

    from retold.catalog.queries import ls, paths_of
    from retold.render.words import plural
    from retold.server.viewer.address import Address
    from retold.server.viewer.app import viewer
    from retold.server.viewer.running import listener, run

    roots = paths_of(paths, progress)
    with listener(port) as listening:
        # Indexed now, on all cores, so that the first page is quick.
        sessions = ls(*roots, progress=progress).sessions
        start = Address(token or secrets.token_urlsafe(24))
        is_one = len(sessions) == 1 and bool(roots) and all(map(Path.is_file, roots))
        place = start.session(sessions[0].path) if is_one else start.to("/")
        url = f"http://127.0.0.1:{listening.getsockname()[1]}{place}"
        app = viewer(roots, start.token)
        click.echo(url)
        warn(f"Serving {plural(len(sessions), 'session')}. Press Ctrl-C to stop.")
        if launch:
            click.launch(url)
        run(app, listening)
