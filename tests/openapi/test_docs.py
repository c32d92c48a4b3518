import json
import re
from pathlib import Path

from tests.openapi.support import TEXT, body, document, operation, parameter, record
from tests.registry.registries import load

PAGE = Path(__file__).parents[2] / "docs" / "how-to/openapi.md"


def test_the_example_gives_the_tools_that_the_page_says(tmp_path):
    pets = {
        "get": operation("listPets", parameter("cursor"), tags=["pets"]),
        "post": operation("addPet", tags=["pets"], requestBody=body(record(owner=TEXT))),
        "delete": operation("dropPets", tags=["pets"]),
    }
    files = {
        "pets.yaml": re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1],
        "specs/pets.json": json.dumps(document({"/pets": pets, "/orders": {"get": {}}})),
    }
    tools = {name: each.operation.tool for name, each in load(tmp_path, files).items()}
    assert list(tools) == ["pets.listPets", "pets.addPet"]
    assert "next_page" in tools["pets.listPets"].description
    assert tools["pets.addPet"].bind == {"owner": "user_id"}
