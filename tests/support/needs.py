"""Things a test needs that a bare clone may lack. It skips there, and fails in CI."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def need(present, reason):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_program(name):
    path = shutil.which(name)
    need(path, f"{name} is not installed")
    return path


def need_data(name):
    path = ROOT.parent / "shared" / "data" / name
    need(path.exists(), f"the recorded data set ({name}) is not beside this checkout")
    return path
