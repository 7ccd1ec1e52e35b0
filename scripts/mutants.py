#!/usr/bin/env python3
"""Measures how many of cargo-mutants' changes the simulator's random runs kill.

It draws a seeded sample of changes to `session`, `queue` and `recipe` that compile. Each gets the first runs that call
its function. Only a flaw or a hang kills it, and an unreached mark does not. Some of the simulator's checks were
written with the sample of seed 1 in view, so another seed gives a fairer figure.

A build for each mutant would take hours. So a copy of the sources gets all of them at once: a function that is
changed has its body twice, and a variable in the environment says which one runs.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The two that are left out need features which the simulator is built without.
FOLDERS = "-f src/session/** -f src/queue/** -f src/recipe/** -e tls.rs -e kerberos.rs".split()
# A run that takes more is taken to hang.
LIMITS = ["prlimit", "--cpu=20", "--as=4000000000", "--core=0"]
SWITCH = """
fn is_mutant(number: usize) -> bool {
    use std::sync::{LazyLock, Once};
    static CHOSEN: LazyLock<Option<usize>> = LazyLock::new(|| std::env::var("MUTANT").ok()?.parse().ok());
    static REACHED: [Once; 10_000] = [const { Once::new() }; 10_000];
    REACHED[number].call_once(|| println!("reached {number}"));
    *CHOSEN == Some(number)
}
"""


@dataclass(frozen=True)
class Mutant:
    number: int
    name: str
    file: str
    # Where its function's body is in the file, and what that becomes.
    body: tuple[int, int]
    changed: str
    returns: str

    def switch(self) -> tuple[str, str]:
        """What goes before and after the usual body. Where the return type is opaque, both bodies must share one."""
        chosen = f"if crate::is_mutant({self.number})"
        if re.match(r"-> impl \w*Iterator", self.returns):
            both = "|(a, b): (Option<_>, Option<_>)| a.into_iter().flatten().chain(b.into_iter().flatten())"
            return f"({both})({chosen} {{ (Some({self.changed}), None) }} else {{ (None, Some(\n", ")) })"
        if self.returns.startswith("-> impl"):
            either = "futures_util::future::Either"
            return f"{chosen} {{ {either}::Left({self.changed}) }} else {{ {either}::Right(\n", ") }"
        return f"{chosen} {{ {self.changed} }} else {{\n", "}"


def copy_tree(copy: Path, changed: dict[str, str]) -> None:
    """Copies the repository, with the `changed` texts for some files. It writes only what differs, to spare builds."""
    files = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for file in (file for file in files.splitlines() if (ROOT / file).is_file()):
        content = changed[file].encode() if file in changed else (ROOT / file).read_bytes()
        if not (copy / file).exists() or (copy / file).read_bytes() != content:
            (copy / file).parent.mkdir(parents=True, exist_ok=True)
            (copy / file).write_bytes(content)
            (copy / file).chmod((ROOT / file).stat().st_mode)


def list_mutants(seed: int) -> list[Mutant]:
    """In the order of `seed`. A mutant's place does not depend on its line, so it outlasts most edits."""
    listed = json.loads(subprocess.check_output(["cargo", "mutants", "--list", "--json", *FOLDERS], cwd=ROOT))
    seen: Counter[str] = Counter()
    ranked = []
    # A constant has no function, and so no body to switch.
    for entry in (entry for entry in listed if entry["function"]):
        text = (ROOT / entry["file"]).read_text()
        lines = text.splitlines(keepends=True)
        first, last, start, end = (
            len("".join(lines[: span[side]["line"] - 1])) + span[side]["column"] - 1
            for span in (entry["function"]["span"], entry["span"])
            for side in ("start", "end")
        )
        first = text.index("{\n", text.index("fn ", first))
        key = re.sub(r":\d+:\d+", "", entry["name"])
        seen[key] += 1
        rank = hashlib.sha256(f"{seed} {key} {seen[key]}".encode()).digest()
        changed = text[first:start] + entry["replacement"] + text[end:last]
        ranked.append((rank, entry["name"], entry["file"], (first, last), changed, entry["function"]["return_type"]))
    return [Mutant(number, *entry[1:]) for number, entry in enumerate(sorted(ranked))]


def plant(copy: Path, mutants: list[Mutant]) -> dict[tuple[str, int], Mutant]:
    """Returns the mutant to blame for an error in each file and line."""
    blame = {}
    for source in (ROOT / "src").rglob("*.rs"):
        file, text, planted, done = str(source.relative_to(ROOT)), source.read_text(), "", 0
        for first, last in sorted({mutant.body for mutant in mutants if mutant.file == file}):
            planted, closing = planted + text[done:first] + "{\n", "}"
            for mutant in (mutant for mutant in mutants if (mutant.file, mutant.body) == (file, (first, last))):
                line, (before, after) = planted.count("\n") + 1, mutant.switch()
                planted, closing = planted + before, after + closing
                blame.update({(file, at): mutant for at in range(line, planted.count("\n") + 1)})
            planted, done = planted + text[first:last] + closing, last
        planted += text[done:] + (SWITCH if file == "src/lib.rs" else "")
        if (copy / file).read_text() != planted:
            (copy / file).write_text(planted)
    return blame


def build(copy: Path, order: list[Mutant], count: int) -> list[Mutant]:
    """Builds the campaign with the first `count` mutants that compile, and returns those."""
    cargo = ["--profile", "sim", "--features", "sim", "--target-dir", "target", "--quiet"]
    while True:
        # About half of them do not compile.
        blame = plant(copy, order[: count * 3])
        command = ["cargo", "check", "--lib", "--message-format=short", *cargo]
        check = subprocess.run(command, cwd=copy, capture_output=True, text=True)
        if check.returncode == 0:
            break
        errors = re.findall(r"^(src/\S+):(\d+):\d+: error", check.stderr, re.MULTILINE)
        broken = {blame[file, int(line)] for file, line in errors if (file, int(line)) in blame}
        if not broken:
            raise SystemExit(check.stderr)
        tried, order = order[: count * 3], order[count * 3 :]
        tried = [mutant for mutant in tried if mutant not in broken]
        order = tried if len(tried) >= count * 1.2 else tried + order
    plant(copy, order[:count])
    subprocess.run(["cargo", "build", "--bin", "sim-campaign", *cargo], cwd=copy, check=True, stderr=subprocess.DEVNULL)
    # The campaign reads its marks from the sources, and must find each only once.
    plant(copy, [])
    return order[:count]


def run(copy: Path, seed: int, mutant: Mutant | None) -> subprocess.CompletedProcess[str]:
    settings = {"ZKLOCK_SIM_SEED": seed, "ZKLOCK_SIM_RUNS": 1, "MUTANT": mutant and mutant.number, "TMPDIR": copy}
    env = os.environ | {name: str(value) for name, value in settings.items()}
    return subprocess.run([*LIMITS, copy / "target/sim/sim-campaign"], env=env, capture_output=True, text=True)


def is_killed(copy: Path, mutant: Mutant, usual: dict[int, str], cap: int) -> bool:
    """`usual` has each seed's output with no mutant. A run that never calls a mutant's function cannot kill it."""
    seeds, changed = [seed for seed, output in usual.items() if f"reached {mutant.number}\n" in output][:cap], 0
    for seed in seeds:
        outcome = run(copy, seed, mutant)
        if outcome.returncode != 0:
            print(f"{mutant.number} {mutant.name}: killed by seed {seed}", flush=True)
            return True
        changed += outcome.stdout.splitlines()[-1] != usual[seed].splitlines()[-1]
    print(f"{mutant.number} {mutant.name}: SURVIVES {len(seeds)} runs, and changes {changed} digests", flush=True)
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="decides the sample")
    parser.add_argument("--count", type=int, default=60, help="the size of the sample")
    parser.add_argument("--runs", type=int, default=250, help="how many runs there are, from seed 1 on")
    parser.add_argument("--cap", type=int, default=60, help="the most runs that one mutant gets")
    parser.add_argument("--copy", type=Path, default=ROOT / "target/mutants", help="where to build")
    args = parser.parse_args()
    copy = args.copy.resolve()
    copy_tree(copy, {})
    mutants = build(copy, list_mutants(args.seed), args.count)

    usual = {}
    for seed in range(1, args.runs + 1):
        outcome = run(copy, seed, None)
        if outcome.returncode != 0:
            raise SystemExit(f"seed {seed} fails with no mutant:\n{outcome.stdout}")
        usual[seed] = outcome.stdout
    print(f"{sum(is_killed(copy, mutant, usual, args.cap) for mutant in mutants)} of {len(mutants)} were killed")


if __name__ == "__main__":
    main()
