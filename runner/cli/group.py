"""The `ratchet` command group: its help, its options, and the mapping from exceptions to exit statuses."""

import sys
from pathlib import Path
from typing import Any

import click

from .output import print_json, print_message

HELP_SECTIONS = {
    "Evolve": ("speedup", "evolve", "init", "verify", "try", "submit", "import"),
    "Inspect the results": ("status", "show", "report", "harvest", "replay", "cancel"),
    "From a goal to verified code": ("auto", "interview", "pm", "seed", "run", "evaluate", "ralph", "resume"),
    "Get help with the work": ("tutorial", "qa", "unstuck", "publish"),
    "Check the sandbox and the judge": ("doctor", "audit"),
    "Work inside coding agents": ("setup", "mcp", "uninstall", "update"),
}


class RatchetGroup(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        listed = [name for names in HELP_SECTIONS.values() for name in names]
        for title, names in {
            **HELP_SECTIONS,
            "More": [name for name in self.commands if name not in listed],
        }.items():
            rows = [
                (name, self.commands[name].get_short_help_str(80)) for name in names if name in self.commands
            ]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        from .. import exit_statuses

        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits without a message
        except (KeyboardInterrupt, click.Abort):
            status, message = exit_statuses.INTERRUPTED, "Interrupted."
        except exit_statuses.EXPECTED_ERRORS as error:
            status, message = exit_statuses.describe_error(error)
        print_message(message if status == exit_statuses.INTERRUPTED else f"Error: {message}")
        if ctx.meta.get("json"):
            print_json({"error": message, "status": status})
        sys.exit(status)


@click.group(
    cls=RatchetGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.option(
    "-C",
    "directory",
    type=click.Path(path_type=Path),
    default=".",
    metavar="DIR",
    help="Work on the experiment in DIR.",
)
@click.version_option(package_name="ratchet-evolve", prog_name="ratchet")
@click.pass_context
def main(ctx: click.Context, directory: Path) -> None:
    """Evolves code in sandboxed containers, and promotes only what wins on a hidden holdout."""
    ctx.obj = directory


def _store_json_flag(ctx: click.Context, _: click.Parameter, value: bool) -> bool:
    ctx.meta["json"] = value
    return value


json_option = click.option(
    "--json", "as_json", is_flag=True, callback=_store_json_flag, help="Print one JSON value."
)
