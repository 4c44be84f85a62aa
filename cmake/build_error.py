"""The error that the build scripts share."""


class BuildError(Exception):
    """Something that the user can put right; shown as its message alone, without a traceback."""
