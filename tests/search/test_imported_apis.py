"""Operations of an OpenAPI document: short requests find them, and their look-ups come along."""

import json

import pytest
from msgspec.structs import replace

from tests.search.sets import import_api

both = pytest.mark.parametrize("embeddings", ["off", ""], ids=["base", "hybrid"])

TEXT = {"type": "string"}
THING = {"type": "object", "properties": {"id": TEXT, "name": TEXT}}
SETTINGS = ("cover", "colour", "mood", "language", "genre", "era", "tempo", "owner note", "sharing", "folder")


def operation(name, summary, required=(), returns=None, **more):
    parameters = [{"name": each, "in": "query", "required": True, "schema": TEXT} for each in required]
    content = {"content": {"application/json": {"schema": returns}}} if returns else {}
    responses = {"200": {"description": "Done.", **content}}
    return {"operationId": name, "summary": summary, "parameters": parameters, "responses": responses, **more}


def page_of(schema):
    items = {"type": "array", "items": {"$ref": f"#/components/schemas/{schema}"}}
    return {"type": "object", "properties": {"items": items}}


def paths():
    fields = {each: TEXT | {"description": f"The {each} that listeners see at the top."} for each in SETTINGS}
    body = {"content": {"application/json": {"schema": {"type": "object", "properties": fields}}}}
    parts = {
        f"/playlists/{{id}}/{part}": {
            "post": operation(f"createPlaylist{part.title()}", f"Create a playlist {part}"),
            "put": operation(f"updatePlaylist{part.title()}", f"Update a playlist {part}"),
        }
        for part in ("comment", "link", "badge", "report", "copy")
    }
    return parts | {
        "/playlists": {
            "get": operation("mine", "Your collections", returns=page_of("Playlist")),
            "post": operation("createPlaylist", "Create a playlist", requestBody=body),
        },
        "/playlists/{id}/tracks": {
            "get": operation("contents", "Contents", returns=page_of("TrackObject")),
            "post": operation("addTrack", "Add a track to a playlist", ["track_id"]),
        },
        "/albums/{album_id}/tracks": {"get": operation("sides", "Sides", returns=page_of("TrackObject"))},
        "/albums": {"get": operation("shelf", "Shelf", returns=page_of("Album"))},
        "/find": {"get": operation("search", "Browse the catalog", ["q"], page_of("TrackObject"))},
    }


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    looping = {"allOf": [THING, {"properties": {"next": {"$ref": "#/components/schemas/TrackObject"}}}]}
    schemas = {"Playlist": THING, "Album": THING, "TrackObject": looping}
    document = tmp_path_factory.mktemp("api") / "music.json"
    document.write_text(
        json.dumps({"openapi": "3.1.0", "paths": paths(), "components": {"schemas": schemas}})
    )
    return [each.tool for each in import_api("music", document)]


def names(found):
    return [each.name.removeprefix("music.") for each in found]


@both
def test_many_arguments_do_not_hide_an_operation(searcher, tools, embeddings):
    assert names(searcher(tools, embeddings)("create a playlist"))[0] == "createPlaylist"


@both
def test_a_common_verb_finds_its_synonym(searcher, tools, embeddings):
    assert names(searcher(tools, embeddings)("edit the playlist badge"))[0] == "updatePlaylistBadge"


@both
def test_the_tools_that_supply_the_required_ids_are_offered(searcher, tools, embeddings):
    found = names(searcher(tools, embeddings)("add the track Yesterday to my playlist", k=8))
    assert found[:2] == ["addTrack", "search"] and "mine" in found
    assert "sides" not in found  # it would need an album's id first


def test_one_look_up_for_two_ids_is_preferred_to_one_for_each(searcher, tools):
    by_name = {each.name: each for each in tools}
    both_ids = replace(by_name["music.shelf"], supplies_ids=by_name["music.addTrack"].needs_ids)
    search = searcher([by_name["music.addTrack"], by_name["music.mine"], by_name["music.search"], both_ids])
    assert names(search("add Yesterday")) == ["addTrack", "shelf"]


def test_a_look_up_that_the_caller_may_not_use_is_not_offered(searcher, tools):
    (adding,) = (each for each in tools if each.name == "music.addTrack")
    others = [each for each in tools if each is not adding]
    search = searcher([replace(adding, scope="orders.add"), *others])
    assert names(search("add the track Yesterday to my playlist", "clerk")) == ["addTrack"]
