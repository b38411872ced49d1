import os
from types import SimpleNamespace

import pytest

pytest.register_assert_rewrite("files", "processes", "reference", "replay")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # These tests hold fp32 on a CPU to tight bounds; `make gpu-check` is for GPUs.
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("FARSPAN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    from forked import Fork
    from processes import FARSPAN

    folder = tmp_path_factory.mktemp("keys")
    with Fork([*FARSPAN, "keygen", "--out", folder]) as keygen:
        keygen.finish()
    return folder


@pytest.fixture(scope="session")
def star_keys(tmp_path_factory):
    from stars import NAMES, keygen

    folder = tmp_path_factory.mktemp("star-keys")
    keygen(folder, "--sites", ",".join(NAMES))
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def job(tmp_path, out):
    from files import small_job

    return small_job(tmp_path) | {"out": out}


@pytest.fixture
def call(capfd):
    """Runs a command that needs no rank in this process, which saves the seconds of a start."""
    from farspan import _host  # noqa: I001, it loads the libraries that _core needs
    from farspan import _core

    def refuse_to_launch(*_):
        raise AssertionError("the input was accepted")

    host = SimpleNamespace(**vars(_host) | {"launch": refuse_to_launch})

    def run(*words, status=0):
        capfd.readouterr()
        actual = _core.run_command([os.fsencode(str(word)) for word in words], host)
        output = "".join(capfd.readouterr())
        assert actual == status, output
        return output

    return run
