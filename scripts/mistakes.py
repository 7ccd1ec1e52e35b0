#!/usr/bin/env -S python3 -B
"""Plants each mistake of mistakes.toml in a copy of the tree, and fails unless its check then fails.

Each mistake takes a build. In the end, the runs and tests that failed must pass with no mistake. Needs Python 3.11.
"""

import argparse
import os
import re
import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path

from mutants import ROOT, copy_tree

CARGO = ["--features", "sim", "--target-dir", "target", "--quiet"]
# Seconds of CPU after which a check is taken to hang. It gets two more for each random run.
PATIENCE = 1800


@dataclass(frozen=True)
class Runs:
    """Random runs of the simulator."""

    seed: int
    count: int


@dataclass(frozen=True)
class Test:
    """A unit test, or one in tests/sim."""

    name: str


@dataclass(frozen=True)
class Mistake:
    name: str
    what: str
    edits: list[dict[str, str]]
    test: str | None = None

    def planted(self) -> dict[str, str]:
        """The text of each file that it changes."""
        texts: dict[str, str] = {}
        for edit in self.edits:
            file, old = edit["file"], edit["old"]
            text = texts.get(file) or ((ROOT / file).read_text() if (ROOT / file).exists() else "")
            if text.count(old) != 1:
                raise SystemExit(f"{self.name}: {file} has this {text.count(old)} times, and not once:\n{old}")
            texts[file] = text.replace(old, edit["new"])
        return texts


def failure(copy: Path, check: Runs | Test) -> Runs | Test | None:
    """Returns the one run or test that fails, if any. Any other trouble, such as a failed build, ends the script."""
    env = os.environ | {"TMPDIR": str(copy)}
    if isinstance(check, Runs):
        command = ["cargo", "run", "--profile", "sim", *CARGO, "--bin", "sim-campaign"]
        env |= {"ZKLOCK_SIM_SEED": str(check.seed), "ZKLOCK_SIM_RUNS": str(check.count)}
    else:
        target = ["--lib"] if check.name.startswith(("queue::", "session::")) else ["--test", "sim"]
        command = ["cargo", "test", *CARGO, *target, "--", "--exact", check.name]
    limits = ["prlimit", f"--cpu={PATIENCE + 2 * (check.count if isinstance(check, Runs) else 0)}", "--core=0"]
    outcome = subprocess.run([*limits, *command], cwd=copy, env=env, capture_output=True, text=True)
    if isinstance(check, Runs) and (seed := re.search(r"^to repeat it: ZKLOCK_SIM_SEED=(\d+)", outcome.stdout, re.M)):
        return Runs(int(seed[1]), 1)
    if "test result: FAILED" in outcome.stdout:
        return check
    # A mark that no run reaches is no flaw, and a name that matches no test is no pass.
    if " 0 flaws, " in outcome.stdout or "test result: ok. 1 passed" in outcome.stdout:
        return None
    raise SystemExit(f"{outcome.stdout}{outcome.stderr}{check} gave no verdict, and the status {outcome.returncode}")


def main() -> None:
    entries = tomllib.loads((ROOT / "scripts/mistakes.toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The mistakes: {', '.join(entries)}")
    parser.add_argument("names", nargs="*", metavar="NAME", help="the mistakes to plant; by default all")
    parser.add_argument("--check", action="store_true", help="only verify that each replacement applies exactly once")
    parser.add_argument("--runs", type=int, default=5000, help="the most runs that one mistake gets, from seed 1 on")
    parser.add_argument("--copy", type=Path, default=ROOT / "target/mistakes", help="where to build")
    args = parser.parse_args()
    if unknown := set(args.names) - set(entries):
        parser.error(f"there is no mistake named {', '.join(sorted(unknown))}; --help lists them")
    copy = args.copy.resolve()
    if copy == ROOT:
        parser.error("--copy must not be the tree itself")
    mistakes = [Mistake(name, **entries[name]) for name in args.names or entries]
    planted = [mistake.planted() for mistake in mistakes]
    if args.check:
        print(f"all {len(mistakes)} mistakes apply")
        return

    failures = []
    for mistake, texts in zip(mistakes, planted):
        copy_tree(copy, texts)
        print(f"{mistake.name}: {mistake.what}", end=" ", flush=True)
        failed = failure(copy, Test(mistake.test)) if mistake.test else failure(copy, Runs(1, args.runs))
        print(f"Found by {failed}." if failed else "It SURVIVES.", flush=True)
        failures.append(failed)
    copy_tree(copy, {})
    for check in {failed for failed in failures if failed}:
        if failure(copy, check):
            raise SystemExit(f"{check} also fails with no mistake")
    if None in failures:
        raise SystemExit(f"{failures.count(None)} of {len(mistakes)} mistakes survived")
    print(f"all {len(mistakes)} mistakes were found")


if __name__ == "__main__":
    main()
