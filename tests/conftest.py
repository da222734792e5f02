import os
from pathlib import Path

import jax
import optax
import pytest
from hypothesis import HealthCheck, settings
from jax.experimental.compilation_cache import compilation_cache

from algoperf_shim.cache import CACHE_VARIABLE
from algoperf_shim.cli.main import run_command
from algoperf_shim.garbage import collect_garbage_rarely

# Code that needs either has to ask for it, so that no broadcast or cast happens by accident.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
# One function of optax's does not ask: it raises a traced decay to the power of a whole number.
_home = optax.tree if hasattr(optax, "tree") else optax._src.transform
_home.bias_correction = jax.numpy_dtype_promotion("standard")(_home.bias_correction)

collect_garbage_rarely()

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_configure(config):
    """All workers and later runs share what XLA has compiled. `--cache-clear` empties it."""
    jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def without_the_tests_cache():
    """For a test of the shim's own compile cache, which gives way to one that is already set up."""
    folder = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_compilation_cache_dir", folder)
    compilation_cache.reset_cache()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test reads or fills the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CACHE_VARIABLE, str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Most tests spend their time compiling, and LLVM's optimiser takes half of that."""
    quick = item.get_closest_marker("optimized") is None
    jax.config.update("jax_disable_most_optimizations", quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(quick)  # For the processes that it starts.


@pytest.fixture(scope="session")
def test_files():
    if not os.environ.get("ALGOPERF_TEST_FILES"):
        pytest.skip("ALGOPERF_TEST_FILES is not set; see docs/contributing.md")
    return Path(os.environ["ALGOPERF_TEST_FILES"])


@pytest.fixture(scope="session")
def data_dir(test_files):
    return str(test_files / "data")


@pytest.fixture
def shim(tmp_path, monkeypatch, capsys):
    """Runs the command line in an empty folder. Returns all that it printed."""
    monkeypatch.chdir(tmp_path)

    def call(*argv, status=0):
        capsys.readouterr()
        result = run_command([str(argument) for argument in argv])
        printed = "".join(capsys.readouterr())
        assert result == status, printed
        return printed

    return call


@pytest.fixture
def other_peoples_code():
    """It may rely on implicit promotion."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def leaderboard(other_peoples_code):
    if not os.environ.get("ALGOPERF_LEADERBOARD"):
        pytest.skip("ALGOPERF_LEADERBOARD is not set; see docs/contributing.md")
    return Path(os.environ["ALGOPERF_LEADERBOARD"])
