"""``python -m timeflow`` runs the command line."""

from timeflow.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
