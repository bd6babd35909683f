"""The `habitus` command. It parses arguments and prints; each command's work is one public function."""

from habitus.cli.app import main

__all__ = ["main"]
