"""Runs other programs, for the checks of the deployment files and the packaging."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
CASI = Path(sys.executable).with_name("casi")


def attempt(*command, **options):
    return subprocess.run(
        [str(part) for part in command], capture_output=True, text=True, timeout=900, **options
    )


def output(*command, **options):
    """What a command printed. It must succeed."""
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
