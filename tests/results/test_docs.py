import json
import re

import yaml

from reach_workers.catalog.definitions import Shaping
from reach_workers.results.masking import Scrubber
from tests.results.support import Shaper
from tests.support.programs import REPOSITORY

PAGE = (REPOSITORY / "docs" / "reference/results.md").read_text()
EXAMPLES = dict(re.findall(r"```(\w+)\n(.*?)\n```", PAGE, re.DOTALL))
VALUE = {"total": 128, "rows": [{"id": number} for number in range(128)]}


def test_the_first_example_gives_what_the_manual_shows():
    [tool] = yaml.safe_load(EXAMPLES["yaml"])["tools"]
    steps = {name: tuple(tool[name]) for name in ("mask", "output_format")}
    shaping = Shaping(success_when=tool["success_when"], result_path=tool["result_path"], **steps)
    outcome = Shaper(shaping, 4000, Scrubber()).shape_json(re.search("answers `(.*?)`", PAGE)[1].encode())
    assert json.loads(outcome.data) == json.loads(EXAMPLES["json"])


def test_the_automatic_view_is_as_the_manual_shows():
    assert Shaper(Shaping(), 300, Scrubber()).shape(VALUE, "c1").summary == EXAMPLES["text"]


def test_the_template_reads_as_the_manual_says():
    outcome = Shaper(Shaping(summary_template=EXAMPLES["jinja"]), 300, Scrubber()).shape(VALUE)
    assert f"reads `{outcome.summary}`" in PAGE
