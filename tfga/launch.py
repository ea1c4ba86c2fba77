"""`python -m tfga.launch`."""

from tfga.cli.launcher.main import main

if __name__ == "__main__":
    main()
