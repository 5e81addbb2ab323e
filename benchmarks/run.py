"""Install the peers, make the inputs and print the figures: `uv run python benchmarks/run.py`."""

import argparse
import compileall
import json
import os
import shutil
import sysconfig
from pathlib import Path

import corpus
import peers
import shapes
import targets
from measure import isolate

ROOT = Path(__file__).resolve().parent.parent


class Inputs:
    """Each is made once and kept for later runs."""

    def __init__(self, folder, seed):
        self.folder, self.seed = folder / f"inputs-{seed}", seed

    def made(self, name, make):
        if not (note := self.folder / f"{name}.json").exists():
            shutil.rmtree(self.folder / name, ignore_errors=True)
            (self.folder / name).mkdir(parents=True)
            note.write_text(json.dumps(make(self.folder / name)))
        return json.loads(note.read_text())

    def corpus(self, megabytes):
        sizes, name = corpus.usual(megabytes, self.seed), f"corpus-{megabytes}"
        return self.folder / name, self.made(name, lambda at: corpus.write(at, sizes, self.seed))


def print_table(headers, rows):
    print(f"\n| {' | '.join(headers)} |\n{'|---' * len(headers)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(targets.JOBS)}, shapes")
    parser.add_argument(
        "--work", type=Path, default=ROOT / ".benchmarks", help="for peers and inputs"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    jobs, work = given.jobs or targets.JOBS, given.work.resolve()
    if unknown := set(jobs) - {*targets.JOBS, "shapes"}:
        parser.error(f"no such job: {', '.join(unknown)}")

    peers.install(work / "peers")
    if not isolate():
        print("No network namespace is available, so the peers can reach the network.")
    # As pip would leave it, and as the peers are.
    for folder in (ROOT / "src", sysconfig.get_path("purelib")):
        compileall.compile_dir(folder, quiet=2, workers=os.cpu_count())
    inputs = Inputs(work, given.seed)
    against = targets.Targets(work / "peers", inputs, given.repeats)
    if chosen := [job for job in jobs if job != "shapes"]:
        print_table(targets.HEADERS, (row for job in chosen for row in getattr(against, job)()))
    if "shapes" in jobs:
        print_table(shapes.HEADERS, shapes.rows(inputs))


if __name__ == "__main__":
    main()
