"""The `megaflow` command, and `python -m megaflow`."""

import sys


def main() -> None:
    try:
        from megaflow.cli import app

        app(prog_name="megaflow")
    except KeyboardInterrupt:  # While the command line is still loading.
        sys.exit(130)


if __name__ == "__main__":
    main()
