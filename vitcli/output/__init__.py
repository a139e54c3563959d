"""Writing results: formats, resuming, sorting and reports."""
