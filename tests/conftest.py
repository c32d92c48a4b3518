import os
import signal

from celery.result import AsyncResult

from tests.support.kernel import UNCONFINED_IF_NEEDED
from tests.support.programs import advice_on_skips

os.environ.update(UNCONFINED_IF_NEEDED)

# A result that is collected after its test would try its stopped Redis for 20 s, inside some other test.
del AsyncResult.__del__

# A job started with `&` ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_terminal_summary(terminalreporter):
    # Read from the reports, because under xdist the skips happened in other processes.
    if skipped := terminalreporter.stats.get("skipped"):
        terminalreporter.section(f"{len(skipped)} skipped")
        for line in advice_on_skips(report.longrepr[2].removeprefix("Skipped: ") for report in skipped):
            terminalreporter.line(line)
