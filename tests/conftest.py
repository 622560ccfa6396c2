import os

import pytest

from tests.support import REPO

IN_CI = bool(os.environ.get("CI"))
SHARED_DATA = REPO.parent / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data sets beside the checkout, which a user's clone does not have."""
    return SHARED_DATA


def pytest_collection_modifyitems(config, items):
    if SHARED_DATA.is_dir():
        return
    left_out = [
        item
        for item in items
        if "shared_data" in item.fixturenames or item.get_closest_marker("shared_data")
    ]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def tensorflow():
    """TensorFlow, started as the command line starts it."""
    from fedtrain.backends.tensorflow.backend import start_tensorflow

    start_tensorflow()
    import tensorflow

    return tensorflow


def _fail_if_skipped(report):
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))
