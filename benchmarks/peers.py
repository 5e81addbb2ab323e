"""Installs each peer in an environment of its own."""

import subprocess
from pathlib import Path

PYTHON_PEERS = {
    "agentsview": ("0.46.1", ">=3.11"),
    "atif-make": ("0.10.0", ">=3.12"),
    "claude-code-log": ("1.7.0", ">=3.11"),
    "inspect-ai": ("0.3.299", ">=3.11"),
    "pydantic-evals": ("2.85.0", ">=3.11"),
}
CCUSAGE = "20.0.24"


def install(folder: Path) -> None:
    for name, (version, python) in PYTHON_PEERS.items():
        if not (done := folder / name / f"installed-{version}").exists():
            print(f"installing {name} {version}", flush=True)
            _run("uv", "venv", "-q", "--clear", "--no-project", "-p", python, folder / name)
            _run(
                "uv",
                "pip",
                "install",
                "-q",
                "--compile-bytecode",
                "-p",
                folder / name,
                f"{name}=={version}",
            )
            done.touch()
    if not (done := folder / "ccusage" / f"installed-{CCUSAGE}").exists():
        print(f"installing ccusage {CCUSAGE}", flush=True)
        _run("npm", "install", "--silent", "--prefix", folder / "ccusage", f"ccusage@{CCUSAGE}")
        done.touch()


def _run(*argv) -> None:
    subprocess.run(list(map(str, argv)), check=True)
