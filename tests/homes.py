"""What a command has left in `GEMLET_HOME`."""

from pathlib import Path


def stored(home: Path) -> set[Path]:
    """Every file and folder but the records of self-checks and calibrations, which hold no text.

    Whether there is one depends on the machine's CPU and GPU, and on which test of a process first loads a model.
    """
    return set(home.rglob("*")) - {*home.glob("*.checked"), home / "calibrations", *home.glob("calibrations/*")}


def stored_files(home: Path) -> set[Path]:
    return set(filter(Path.is_file, stored(home)))
