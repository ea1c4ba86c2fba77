"""`python -m tfga.predict`."""

from tfga.cli.predict import main

if __name__ == "__main__":
    main()
