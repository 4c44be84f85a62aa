"""Any Slurm node list gives a plain host name or an error that says what to set."""

import re
import sys

import atheris

with atheris.instrument_imports(include=["ucc_safe"]):
    from ucc_safe.launchers.slurm import first_node

_ALPHABET = "ab.-0123456789,[]"


def check(data):
    # Coverage cannot see into a regular expression, so most bytes are mapped onto the syntax.
    node_list = "".join(_ALPHABET[b % len(_ALPHABET)] if b > 31 else chr(b) for b in data)
    try:
        name = first_node(node_list)
    except ValueError as error:
        assert "set MASTER_ADDR" in str(error)
    else:
        assert re.fullmatch(r"[\w.-]+", name)
        assert first_node(f"{name},other[1-2]") == name


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
