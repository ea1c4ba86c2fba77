"""`python -m tfga.train`."""

from tfga.cli.train import main

if __name__ == "__main__":
    main()
