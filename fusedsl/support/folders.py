"""Where the package lies, and where it keeps files for a user."""

import os
import sys
from pathlib import Path

PACKAGE = Path(sys.modules[__name__.partition(".")[0]].__path__[0])


def user_folder(chosen_by: str, xdg: str, usual: str, on_mac: str, *parts: str) -> Path:
    """The environment variable `chosen_by` names the folder itself, and `xdg` the one that holds ours."""
    if chosen := os.environ.get(chosen_by):
        return Path(os.path.expanduser(chosen))
    home = os.environ.get(xdg) or os.path.expanduser(on_mac if sys.platform == "darwin" else usual)
    return Path(home, "fusedsl", *parts)
