"""`reach add` with an OpenAPI document, and the page "Your first API"."""

import json
import shlex

from tests.add.support import Site, dotenv, registry_text, upstream
from tests.cli.commands import reach
from tests.openapi.support import TEXT
from tests.support import manual
from tests.support.fleet import Fleet
from tests.upstream_mcp.support import served

PAGE = "how-to/first-api.md"
BY_ID = {"parameters": [{"name": "id", "in": "path", "required": True, "schema": TEXT}]}
PETS = {
    "openapi": "3.0.3",
    "info": {"title": "The Pets API"},
    "servers": [{"url": "/v1"}],
    "security": [{"login": []}],
    "components": {"securitySchemes": {"login": {"type": "http", "scheme": "bearer"}}},
    "paths": {
        "/pets": {"get": {"operationId": "listPets"}, "post": {"operationId": "addPet"}},
        "/pets/{id}": BY_ID | {"get": {"operationId": "getPet"}, "delete": {"operationId": "deletePet"}},
    },
}
SPLIT = """\
swagger: '2.0'
info: {title: Shop}
securityDefinitions: {key: {type: apiKey, in: header, name: X-Shop-Key}}
paths:
  /orders: {$ref: parts/orders.yaml}
  /outside: {$ref: ../outside.yaml}
"""


def test_the_page_takes_an_api_from_its_url_to_a_call(tmp_path):
    adding, calling, _ = (shlex.split(each.splitlines()[-1])[1:] for each in manual.examples(PAGE, "sh"))
    written, access, trimmed = manual.examples(PAGE, "yaml")
    with Site() as site, Fleet(tmp_path, {"access.yaml": access}) as fleet:

        def here(text):
            return text.replace("https://pets.example.com", site.url)

        site.add_json("/openapi.json", PETS)
        site.add_json("/v1/pets/7", {"id": 7, "name": "Rex", "owner_phone": "555 0100"})
        said = fleet.run(*map(here, adding)).stdout
        assert said.startswith(manual.examples(PAGE, "text")[0]) and 'scopes: ["pets.*"]' in said
        assert (tmp_path / "registry/pets.yaml").read_text() == here(written)
        (tmp_path / ".env").write_text(manual.examples(PAGE, "ini")[0])
        fleet.write({"pets.yaml": here(trimmed)})
        fleet.worker()
        served(fleet, "pets.getPet")
        pet = json.loads(fleet.run(*calling).stdout)["data"]
        assert pet["name"] == "Rex" and "555" not in pet["owner_phone"]
        assert site.seen[-1] == ("/v1/pets/7", f"Bearer {dotenv(tmp_path)['PETS_TOKEN']}")


def test_a_document_of_several_files_is_copied_with_them(tmp_path):
    (tmp_path / "api/parts").mkdir(parents=True)
    (tmp_path / "api/shop.yml").write_text(SPLIT, "utf-8-sig")
    (tmp_path / "api/parts/orders.yaml").write_text(
        "get: {operationId: orders, parameters: [{$ref: 'q.json#/q'}]}"
    )
    (tmp_path / "api/parts/q.json").write_text(
        json.dumps({"q": {"name": "q", "in": "query", "type": "string"}})
    )
    (tmp_path / "outside.yaml").write_text("get: {operationId: not_mine}")
    refused = reach(tmp_path, "add", "api/shop.yml")
    assert refused.returncode == 1 and "--base-url" in refused.stderr and not (tmp_path / "registry").exists()
    done = reach(tmp_path, *shlex.split(manual.examples(PAGE, "sh")[-1])[1:])
    assert "It has 1 tool: store.orders" in done.stdout and "/outside is not imported" in done.stderr
    assert upstream(tmp_path, "store") == {
        "openapi": "specs/store/shop.yml",
        "base_url": "https://shop.example.com/api",
        "auth": {"type": "header", "name": "X-Shop-Key", "credential_env": "STORE_API_KEY"},
    }
    assert "not_mine" not in registry_text(tmp_path)


def test_an_operation_keeps_a_server_of_its_own(tmp_path):
    upload = {"post": {"operationId": "upload", "servers": [{"url": "https://uploads.example.com"}]}}
    document = PETS | {"servers": [{"url": "https://pets.example.com"}], "paths": {"/files": upload}}
    done = reach(tmp_path, "add", stdin=json.dumps(document))
    assert "base_url" not in upstream(tmp_path, "pets") and "pets.upload" in done.stderr


def test_a_url_is_only_for_a_document_and_its_key_is_not_kept(tmp_path):
    with Site() as site:
        site.add_json("/doc", PETS)
        site.add_json("/mcp.json", {"mcpServers": {"a": {"command": "true"}}})
        said = {
            path: reach(tmp_path, "add", f"{site.url}{path}?key=hidden-1")
            for path in ("/mcp.json", "/no", "/doc")
        }
    assert "is not an OpenAPI document" in said["/mcp.json"].stderr and "HTTP 404" in said["/no"].stderr
    assert upstream(tmp_path, "pets")["base_url"] == f"{site.url}/v1"
    assert "hidden-1" not in registry_text(tmp_path) + "".join(
        each.stdout + each.stderr for each in said.values()
    )
