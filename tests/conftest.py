"""What every test process and its children would otherwise pay for again and again."""

import compileall
import gc

from tests.support.needs import ROOT


def pytest_configure(config):
    # Collecting the tests makes a million objects, and nearly all of them stay.
    gc.set_threshold(20_000)
    # With PYTHONDONTWRITEBYTECODE set, each process that a test starts would compile the package.
    if not hasattr(config, "workerinput"):
        package = ROOT / "coldaisle"
        for folder in package, *(path for path in package.iterdir() if path.is_symlink()):
            compileall.compile_dir(folder, quiet=2)


def pytest_collection_finish():
    gc.freeze()
