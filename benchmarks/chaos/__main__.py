"""The long chaos run: `python -m benchmarks.chaos`. It exits with 1 if a guarantee was broken."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.chaos.registries import RATES
from benchmarks.chaos.run import run_chaos


def report(findings):
    evidence = findings.evidence
    print(f"{findings.endings.total():,} calls and {len(findings.faults)} faults in {findings.seconds:.0f} s")
    print(f"{len(evidence.requests):,} requests at the upstream, {len(evidence.finished):,} audited outcomes")
    print("Put to the test:", evidence.coverage())
    print("Faults:", dict(Counter(name for name, *_ in findings.faults)))
    for (ending, executed), count in findings.endings.most_common():
        print(f"{count:>9,}  {ending} (executed: {executed})")
    for tool, most in evidence.busiest_seconds().items():
        print(f"{tool}: {most} in its busiest second, of {RATES[tool]} allowed")
    for name, cases in findings.breaches.items():
        print(f"{name.replace('_', ' ')}: {len(cases)}", *cases[:5], sep="\n    ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the processes' logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        findings = run_chaos(options.keep or Path(folder), options.seed, options.calls, options.faults)
    report(findings)
    raise SystemExit(any(findings.breaches.values()))


if __name__ == "__main__":
    main()
