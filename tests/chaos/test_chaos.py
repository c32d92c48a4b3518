"""The chaos run of `benchmarks/chaos`, short: every kind of fault once."""

import pytest

from benchmarks.chaos.faults import VICTIMS
from benchmarks.chaos.run import run_chaos


@pytest.mark.timeout(400)
def test_the_guarantees_hold_through_every_kind_of_fault(tmp_path):
    findings = run_chaos(tmp_path, seed=1, calls=2000, faults=len(VICTIMS))
    assert {name: cases for name, cases in findings.breaches.items() if cases} == {}
    assert len({name for name, *_ in findings.faults}) == len(VICTIMS)
    assert findings.endings["success", "yes"] > 1000
    assert [name for name, count in findings.evidence.coverage().items() if not count] == []
