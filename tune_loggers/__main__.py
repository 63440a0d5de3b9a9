"""``python -m tune_loggers``."""

from tune_loggers.cli import main

if __name__ == "__main__":
    main()
