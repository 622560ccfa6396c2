import os

import pytest

from tests.support import BACKEND, HAS_GPU, REPO

pytest.register_assert_rewrite(
    "tests.recovery.toy", "tests.recovery.sweeps", "tests.recovery.restarts"
)

IN_CI = bool(os.environ.get("CI"))
SHARED_DATA = REPO.parent / "shared" / "data"
# These files take minutes. They go first, so that no worker is left alone with one at the end.
LONGEST = {
    *("test_docs", "test_table", "test_recipes", "test_pretrained", "test_histories"),
    *("test_method_tutorial", "test_installed", "test_random_models", "test_kills"),
}


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data sets beside the checkout, which a user's clone does not have."""
    return SHARED_DATA


def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if not is_wanted(item)]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if is_wanted(item)]
    items.sort(key=lambda item: item.path.stem not in LONGEST)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Keeps TensorFlow's tests of algorithms on one worker, where they share compiled code."""
    if BACKEND == "jax" or config.getvalue("dist") != "loadfile":
        return None
    from xdist.scheduler import LoadFileScheduling

    class AlgorithmsTogether(LoadFileScheduling):
        def _split_scope(self, nodeid):
            folder = "tests/algorithms/"
            return folder if nodeid.startswith(folder) else super()._split_scope(nodeid)

    return AlgorithmsTogether(config, log)


def is_wanted(item):
    def needs(name):
        return name in item.fixturenames or item.get_closest_marker(name)

    if needs("shared_data") and not SHARED_DATA.is_dir():
        return False
    if item.get_closest_marker("gpu") and not HAS_GPU:
        return False
    if BACKEND == "jax":  # Tests that compute nothing have run beside the default backend.
        return needs("backend") and not needs("tensorflow")
    return not needs("jax")


@pytest.fixture(scope="session")
def backend(tmp_path_factory):
    """The backend under test, started as the command line starts it."""
    from fedtrain.backends import catalog

    started = catalog.start(BACKEND)
    if BACKEND == "jax" and not HAS_GPU:
        import jax

        # Many tests compile the same programs. The processes that they start compile their own.
        jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return started


@pytest.fixture(scope="session")
def keras(backend):
    import keras

    return keras


@pytest.fixture(scope="session")
def tensorflow(backend):
    """For tests of that backend alone, as is the next for JAX."""
    import tensorflow

    return tensorflow


@pytest.fixture(scope="session")
def jax(backend):
    import jax

    return jax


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
