"""Run one target under atheris."""

import os
import sys
import tempfile

if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["quantkeep"]):
        import quantkeep.api.comparing
        import quantkeep.api.converting
        import quantkeep.api.loading  # noqa: F401
        from tests.fuzz.targets import TARGETS

    os.chdir(tempfile.mkdtemp())
    atheris.Setup([sys.argv[0], "-max_len=48", *sys.argv[2:]], TARGETS[sys.argv[1]])
    atheris.Fuzz()
