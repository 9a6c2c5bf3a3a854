import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]

# These are most of the time that a start takes. Hugging Face's libraries read the environment when imported.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pandas", "pytest", "scipy.optimize"])


def run(*command, cwd=ROOT, **environment):
    """Run a command and return its standard output. If it fails, show both streams."""
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{done.stdout[-3000:]}\n{done.stderr[-6000:]}"
    return done.stdout


def python(*arguments, **kwargs):
    return run(sys.executable, *arguments, **kwargs)


def forked(*arguments, cwd=ROOT, **environment):
    """As `python`, for a script or `-c`, in a process that has imported torch but neither transformers nor us."""
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        process = FORKS.Process(
            target=_main, args=(list(map(str, arguments)), cwd, os.environ | environment, out, err)
        )
        process.start()
        process.join(300)
        process.kill()
        stdout, stderr = out.read_text(), err.read_text()
    assert process.exitcode == 0, f"{stdout[-3000:]}\n{stderr[-6000:]}"
    return stdout


def _main(arguments, cwd, environment, out, err):
    gc.freeze()
    gc.set_threshold(100_000)
    for stream, path in ((sys.stdout, out), (sys.stderr, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream.fileno())
    assert not {"cb_transformers", "huggingface_hub", "transformers"} & set(sys.modules)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")
