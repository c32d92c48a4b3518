"""The released version, installed from git history with the dependencies that it locked."""

import fcntl
import subprocess
import sys

from tests.support.programs import REPOSITORY, need

COMMIT = "1e6e7b5"
EXTRAS = "anthropic,openai,postgres"


def released_python():
    """The interpreter of an environment that holds the release. It is built once, in `.tools`."""
    folder = REPOSITORY / ".tools" / f"release-{COMMIT}-python{sys.version_info.minor}"
    source, python, complete = folder / "source", folder / "bin" / "python", folder / f"has-{EXTRAS}"
    source.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            archive = subprocess.check_output([need("git"), "archive", COMMIT], cwd=REPOSITORY)
            subprocess.run([need("tar"), "-x"], input=archive, cwd=source, check=True)
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
            install = ["install", "--quiet", "--constraint", "requirements.lock", f".[{EXTRAS}]"]
            subprocess.run(
                [sys.executable, "-m", "pip", "--python", python, *install], cwd=source, check=True
            )
            complete.touch()
    return str(python.parent.resolve() / python.name)
