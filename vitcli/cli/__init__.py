"""The command line: options, progress and exit codes. Work is imported when a command runs."""
