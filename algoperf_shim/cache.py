"""The user's cache folder, which holds downloaded data and compiled programs."""

import os
from pathlib import Path

import platformdirs

CACHE_VARIABLE = "ALGOPERF_SHIM_CACHE"


def cache_dir() -> Path:
    """Returns the user's cache folder, which the variable ALGOPERF_SHIM_CACHE overrides."""
    usual = platformdirs.user_cache_dir("algoperf-shim")
    return Path(os.environ.get(CACHE_VARIABLE) or usual).expanduser()
