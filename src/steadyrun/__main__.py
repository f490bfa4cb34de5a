"""`python -m steadyrun`."""

from steadyrun.cli import main

if __name__ == "__main__":
    main()
