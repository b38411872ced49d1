"""The `farspan` command: the C++ command line, with Python as its host."""

import importlib.metadata
import os
import signal
import sys

_REBUILD = (
    "install Farspan again with `pip install --no-build-isolation --force-reinstall --no-deps`"
)


def _run() -> int:
    from farspan import _host  # imports torch, whose libraries the extension needs

    installed = importlib.metadata.version("torch")
    try:
        from farspan import _core
    except ImportError as error:
        problem = f"Farspan's extension does not load with PyTorch {installed} ({error})"
    else:
        if _core.torch_version == installed:
            return _core.run_command([os.fsencode(word) for word in sys.argv[1:]], _host)
        problem = f"Farspan was built for PyTorch {_core.torch_version}, not {installed}"
    print(f"farspan: error: {problem}; {_REBUILD}", file=sys.stderr)
    return 1


def main() -> None:
    # Python's own handler would wait for the C++ command to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = _run()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # every file is closed, and unloading PyTorch takes most of a second


if __name__ == "__main__":
    main()
