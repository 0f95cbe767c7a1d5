"""How often a gate's first three findings name a planted regression, and what explaining adds to a gate's time.

Each case of plants.py is gated as a user would gate it. A script's gate takes about half a minute on a quiet machine.

    python benchmarks/findings.py
    python benchmarks/findings.py --scripts plain --plants sort input identical --keep /tmp/findings
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import plants
from plants import Plant

MAXTEXT_EXAMPLE = Path(__file__).parents[1] / "examples" / "maxtext.yaml"
SCRIPTS = ("plain", "flax", "equinox", "maxtext")
# Wide, so that one pair of launches usually decides.
TOLERANCE = "10%"
FIRST = 3
RIGHT_TARGET, TIME_TARGET = 0.9, 0.5
# A gate that passes need not look for findings, so identical arms are also profiled, which always compares them.
IDENTICAL = {"identical": "gate", "identical-profile": "profile"}


@dataclass(frozen=True)
class Outcome:
    plant: Plant
    # The pairs of file and line that are right. MaxText's cases have none.
    places: set[tuple[str, int]]
    result: dict

    @property
    def findings(self):
        return self.result.get("findings", [])

    @property
    def ran(self):
        return "findings" in self.result and self.result.get("verdict") != "invalid"

    @property
    def of_right_kind(self):
        return [finding for finding in self.findings[:FIRST] if finding["kind"] in self.plant.kinds]

    @property
    def line_is_right(self):
        return any((Path(each["file"] or "").name, each["line"]) in self.places for each in self.of_right_kind)

    @property
    def is_right(self):
        if not self.plant.kinds:
            return self.ran and not self.findings
        return self.line_is_right if self.places else bool(self.of_right_kind)

    @property
    def added_time(self):
        """What explaining took, as a share of the time to the verdict."""
        explaining = (self.result.get("explanation") or {}).get("wall_seconds")
        return explaining / self.result["seconds"] if explaining and self.result.get("seconds") else None


def platform():
    """Ask in another process, so that this one holds no GPU."""
    argv = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def choose(scripts, names):
    everything = [*plants.PLANTS, *(Plant(name, script) for script in SCRIPTS for name in IDENTICAL)]
    known = {word for plant in everything for word in (plant.name, *plant.kinds)}
    if unknown := set(names) - known:
        sys.exit(f"No plant or kind is named {', '.join(sorted(unknown))}. There are: {', '.join(sorted(known))}")
    return [
        plant
        for script in scripts
        for plant in everything
        if plant.script == script and (not names or {plant.name, *plant.kinds} & set(names))
    ]


def commit_script(plant, project):
    """Make a repository whose HEAD is the script as it is."""
    plants.copy_script(plant.script, project)
    author = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "--quiet"], ["add", "."], [*author, "commit", "--quiet", "--message", "Train"]):
        subprocess.run(["git", *arguments], cwd=project, check=True)


def run_case(plant, folder):
    """Run a case, and leave its project, its run folder and what Paceline printed in the folder."""
    shutil.rmtree(folder, ignore_errors=True)
    project = folder / "project"
    project.mkdir(parents=True)
    if plant.script == "maxtext":
        places = set()
        arguments = [
            MAXTEXT_EXAMPLE,
            f"--set=workload.options={json.dumps(plants.SMALL_MAXTEXT | plant.shared)}",
            # This undoes the example's own candidate.
            "--set=candidate.options.remat_policy=none",
            *(f"--set=candidate.options.{name}={json.dumps(value)}" for name, value in plant.options.items()),
            *(f"--set=baseline.env.{name}={value}" for name, value in plant.env.items()),
        ]
    else:
        commit_script(plant, project)
        # Identical arms get the harmless lines too.
        places = plants.apply(plant, project)
        arguments = ["--against", "HEAD", "--", "python", "train.py"]

    command = IDENTICAL.get(plant.name, "gate")
    options = ["--json", "--out", folder / "run", f"--set=gate.tolerance={TOLERANCE}", "--set=gate.max_pairs=4"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | plant.env | {"PATH": path, "PACELINE_HISTORY": str(folder / "history.db")}
    with (folder / "stderr.txt").open("w") as errors:
        argv = [sys.executable, "-m", "paceline", command, *options, *arguments]
        printed = subprocess.run(argv, cwd=project, env=env, stdout=subprocess.PIPE, stderr=errors, text=True).stdout
    (folder / "result.json").write_text(printed)
    return Outcome(plant, places, json.loads(printed or "{}"))


def row(*cells):
    return "{:8} {:18} {:12} {:>6} {:>5} {:>5} {:>7} {:>10}".format(*cells)


def table_row(outcome):
    def figure(value, digits):
        return "" if value is None else f"{value:.{digits}f}"

    plant, result = outcome.plant, outcome.result
    kind = bool(outcome.of_right_kind) if plant.kinds else outcome.is_right
    return row(
        plant.script,
        plant.name,
        result.get("verdict", "" if outcome.ran else "error"),
        figure(result.get("ratio"), 2),
        "yes" if kind else "NO",
        ("yes" if outcome.line_is_right else "NO") if outcome.places else "",
        figure(result.get("seconds"), 0),
        figure(outcome.added_time, 2),
    )


def details(outcome):
    """List the findings and, after a miss, what was expected."""
    for finding in outcome.findings[:FIRST]:
        place = f"{finding['file']}:{finding['line']}  " if finding["file"] else ""
        yield f"{finding['kind']}: {place}{finding['text']}"
    if not outcome.is_right:
        places = " ".join(f"{file}:{line}" for file, line in sorted(outcome.places))
        yield f"expected {' or '.join(outcome.plant.kinds) or 'no findings'} {places}"
        yield str(outcome.result.get("headline") or outcome.result.get("error") or outcome.result.get("sentence"))


def summary(outcomes):
    def rate(what, rights):
        return f"{what}: {sum(rights)} of {len(rights)}" + (f" ({sum(rights) / len(rights):.0%})" if rights else "")

    planted = [each for each in outcomes if each.plant.kinds]
    yield rate(f"The right kind among the first {FIRST} findings", [bool(each.of_right_kind) for each in planted])
    with_lines = rate("With the right line where there is one", [each.is_right for each in planted])
    yield f"{with_lines}. The target is {RIGHT_TARGET:.0%}"
    yield rate("Identical arms without findings", [each.is_right for each in outcomes if not each.plant.kinds])
    if added := [each.added_time for each in planted if each.added_time is not None]:
        yield (
            f"Explaining adds a median of {median(added):.2f} of a gate's time, and at most {max(added):.2f}. "
            f"{sum(each > TIME_TARGET for each in added)} of {len(added)} are over the target of {TIME_TARGET}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, help="default: all on a CPU, and plain on a GPU")
    parser.add_argument("--plants", nargs="+", default=[], metavar="NAME", help="names of plants, or kinds of findings")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep each case here, in place of an earlier run")
    parser.add_argument("--list", action="store_true", help="list the cases and run none")
    options = parser.parse_args()

    here = platform()
    chosen = choose(options.scripts or (SCRIPTS if here == "cpu" else ["plain"]), options.plants)
    cases = [plant for plant in chosen if plant.only_on in (None, here)]
    if left_out := [f"{plant.script} {plant.name}" for plant in chosen if plant not in cases]:
        print(f"Not for a {here.upper()}: {', '.join(left_out)}")
    if options.list:
        for plant in cases:
            print(f"{plant.script:8} {plant.name:18} {' or '.join(plant.kinds)}")
        return

    heading = row("Script", "Plant", "Verdict", "Speed", "Kind", "Line", "Seconds", "Explaining")
    print(heading, flush=True)
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        for plant in cases:
            outcome = run_case(plant, Path(options.keep or scratch, f"{plant.script}-{plant.name}").resolve())
            outcomes.append(outcome)
            print(table_row(outcome), *details(outcome), sep="\n    ", flush=True)
    print("", heading, *map(table_row, outcomes), "", *summary(outcomes), sep="\n")


if __name__ == "__main__":
    main()
