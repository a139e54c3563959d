"""Prints docs/commands.md from the program's own help: `make docs`."""

from typer.main import get_command

from vitcli.cli.main import make_app

if __name__ == "__main__":
    print("# Commands\n\nGenerated from `--help` by `make docs`.")
    program = get_command(make_app())
    root = program.context_class(
        program, info_name="vitcli", terminal_width=100, help_option_names=["-h", "--help"]
    )
    for name, command in {"": program, **program.commands}.items():
        context = command.context_class(command, root, name) if name else root
        print(f"\n## {context.command_path}\n\n```text\n{command.get_help(context)}\n```")
