"""The package's version. `setup.cfg` reads it from here."""

__version__ = "1.0.0"
