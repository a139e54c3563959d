"""The one forward pass, built from basic tensor operations."""
