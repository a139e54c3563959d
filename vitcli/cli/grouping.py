"""Commands whose parameters are frozen records of options, each a section of `--help`."""

import inspect
import re
import shlex
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import typer
from typer.core import TyperCommand

from vitcli.errors import UsageError

FIRST_MODEL = "google/vit-base-patch16-224"


def add_command(app: typer.Typer, name: str, command: Callable[..., None]) -> None:
    """Typer sees each record's fields as options; the command gets the records."""
    parameters = list(_flattened(command, "Options"))

    @wraps(command)
    def run(**values: Any) -> None:
        _call(command, values)

    run.__annotations__ = {parameter.name: parameter.annotation for parameter, _ in parameters}
    vars(run)["__signature__"] = inspect.Signature([parameter for parameter, _ in parameters])
    sections = {parameter.name: section for parameter, section in parameters}
    app.command(name, cls=type(name, (_Command,), {"sections": sections}))(run)


def _flattened(target: Callable[..., Any], section: str) -> Iterator[tuple[inspect.Parameter, str]]:
    for parameter in inspect.signature(target).parameters.values():
        if hasattr(kind := parameter.annotation, "section"):
            yield from _flattened(kind, kind.section)
        else:
            yield parameter.replace(kind=parameter.KEYWORD_ONLY), section


def _call(target: Callable[..., Any], values: dict[str, Any]) -> Any:
    kinds = {name: p.annotation for name, p in inspect.signature(target).parameters.items()}
    groups = {name: _call(kind, values) for name, kind in kinds.items() if hasattr(kind, "section")}
    return target(**{name: (values | groups)[name] for name in kinds})


class _Command(TyperCommand):
    sections: dict[str | None, str]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                section = (
                    "Arguments" if is_argument else self.sections.get(parameter.name, "Options")
                )
                usage = str(parameter.metavar) if is_argument else record[0]
                rows.setdefault(section, []).append((usage, record[1]))
        for section, records in rows.items():
            with formatter.section(section):
                formatter.write_dl(records)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (p for p in self.params if p.param_type_name == "argument")
        return ["[OPTIONS]", *(str(argument.metavar) for argument in arguments)]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = f"{ctx.command_path} {shlex.join(args)}"
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # typer does not export the classes of these two
            if getattr(error, "option_name", None) in ("--model", "-m"):
                meant = re.sub(r" (--model|-m)\b", " --weights", typed)
                raise UsageError(f"The model is named with --weights. Try: {meant}") from error
            if getattr(getattr(error, "param", None), "opts", [""])[0] == "--weights":
                raise UsageError(f"No model is named. Try: {typed} -w {FIRST_MODEL}") from error
            raise
