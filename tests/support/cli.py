"""Running the command line inside the test's own process, which saves importing torch again."""

import contextlib
import io
import json

from ray_jobs.cli import main


def run_cli(*arguments):
    """The exit code, stdout and stderr."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([str(argument) for argument in arguments])
    return code, out.getvalue(), err.getvalue()


def run_json(*arguments):
    code, out, err = run_cli(*arguments, "--json")
    assert code == 0, err
    return json.loads(out)
