"""Random programs with random faults. From tests/: `python -m chaos 0 2000 --jobs 8`."""
