"""Finding, decoding and preprocessing pictures. Nothing here imports torch."""
