import re

from reach_workers.catalog.definitions import Shaping
from reach_workers.results.masking import Scrubber
from tests.results.support import Shaper
from tests.support.programs import REPOSITORY

PAGE = (REPOSITORY / "docs" / "reference/results.md").read_text()
EXAMPLES = dict(re.findall(r"```(\w+)\n(.*?)\n```", PAGE, re.DOTALL))
VALUE = {"total": 128, "rows": [{"id": number} for number in range(128)]}


def test_the_automatic_view_is_as_the_manual_shows():
    assert Shaper(Shaping(), 300, Scrubber()).shape(VALUE, "c1").summary == EXAMPLES["text"]


def test_the_template_reads_as_the_manual_says():
    outcome = Shaper(Shaping(summary_template=EXAMPLES["jinja"]), 300, Scrubber()).shape(VALUE)
    assert f"reads `{outcome.summary}`" in PAGE
