import json

import anthropic.types
import pydantic
import pytest
from google.genai import types as gemini
from openai.types import chat, responses

from reach_workers.calls import CallError, Result
from reach_workers.client.formats import read_tool_calls

RESULTS = [
    Result(call_id="1", status="success", data={"city": "北京"}),
    Result(call_id="2", status="error", error=CallError("NotFound", "No such tool.", False)),
]
GOOD, BAD = (result.for_model() for result in RESULTS)
CALLS = [("a", "first", {"n": 1}), ("b", "second", {})]

CHAT = chat.ChatCompletion.model_validate(
    {"id": "r", "created": 0, "model": "m", "object": "chat.completion"}
    | {
        "choices": [
            {
                "index": index,
                "finish_reason": "tool_calls",
                "message": {
                    "role": "assistant",
                    "content": "Looking.",
                    "tool_calls": [
                        {
                            "id": id,
                            "type": "function",
                            "function": {"name": name, "arguments": json.dumps(arguments)},
                        }
                        for id, name, arguments in CALLS
                    ],
                },
            }
            for index in range(2)
        ]
    }
)
RESPONSE = responses.Response.model_construct(
    output=[
        responses.ResponseReasoningItem(id="t", type="reasoning", summary=[]),
        *(
            responses.ResponseFunctionToolCall(
                id="item", call_id=id, type="function_call", name=name, arguments=json.dumps(arguments)
            )
            for id, name, arguments in CALLS
        ),
    ]
)
MESSAGE = anthropic.types.Message.model_validate(
    {
        "id": "r",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }
    | {
        "content": [
            {"type": "text", "text": "Looking."},
            {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
            *(
                {"type": "tool_use", "id": id, "name": name, "input": arguments}
                for id, name, arguments in CALLS
            ),
        ]
    }
)
PARTS = [
    gemini.Part(function_call=gemini.FunctionCall(id=id, name=name, args=args or None))
    for id, name, args in CALLS
]
GEMINI = gemini.GenerateContentResponse(
    candidates=[
        gemini.Candidate(content=gemini.Content(role="model", parts=[gemini.Part(text="Looking."), *PARTS]))
    ]
)
FORMS = {
    "openai": [CHAT, CHAT.choices[0], CHAT.choices[0].message, CHAT.choices[0].message.tool_calls],
    "openai-responses": [RESPONSE, RESPONSE.output],
    "anthropic": [MESSAGE, MESSAGE.content],
    "gemini": [GEMINI, GEMINI.candidates[0], GEMINI.candidates[0].content, GEMINI.function_calls],
}


@pytest.mark.parametrize("format", FORMS)
def test_calls_are_read_from_a_response_or_any_part_of_it_as_objects_or_dicts(format):
    for form in FORMS[format]:
        plain = [pydantic.TypeAdapter(object).dump_python(form, by_alias=wire) for wire in (True, False)]
        for message in (form, *plain):
            found = read_tool_calls(message)
            calls = [
                (id, name, json.loads(each) if isinstance(each, str) else each)
                for id, name, each in found.calls
            ]
            assert (found.format, calls) == (format, CALLS)


def test_openai_gets_a_message_for_each_result():
    replies = read_tool_calls(CHAT).replies(RESULTS)
    assert pydantic.TypeAdapter(list[chat.ChatCompletionToolMessageParam]).validate_python(replies) == replies
    assert [(each["tool_call_id"], each["content"]) for each in replies] == [("a", GOOD), ("b", BAD)]

    replies = read_tool_calls(RESPONSE).replies(RESULTS)
    assert (
        pydantic.TypeAdapter(list[responses.response_input_param.FunctionCallOutput]).validate_python(replies)
        == replies
    )
    assert [(each["call_id"], each["output"]) for each in replies] == [("a", GOOD), ("b", BAD)]


def test_anthropic_gets_one_message_with_its_errors_marked():
    [reply] = read_tool_calls(MESSAGE).replies(RESULTS)
    blocks = pydantic.TypeAdapter(list[anthropic.types.ToolResultBlockParam]).validate_python(
        reply["content"]
    )
    assert reply["role"] == "user"
    assert [(each["tool_use_id"], each["content"], each["is_error"]) for each in blocks] == [
        ("a", GOOD, False),
        ("b", BAD, True),
    ]


def test_gemini_gets_one_message_and_no_id_that_it_did_not_give():
    message = {
        "parts": [{"functionCall": {"name": "first"}}, {"functionCall": {"name": "second", "id": "b"}}]
    }
    [reply] = read_tool_calls(message).replies(RESULTS)
    answers = [part.function_response for part in gemini.Content.model_validate(reply).parts]
    assert [(each.id, each.name, each.response) for each in answers] == [
        (None, "first", {"output": GOOD}),
        ("b", "second", {"error": BAD}),
    ]


@pytest.mark.parametrize(
    "response",
    [
        MESSAGE.model_copy(update={"stop_reason": "max_tokens"}),
        MESSAGE.model_copy(update={"stop_reason": "refusal"}),
        CHAT.choices[0].model_copy(update={"finish_reason": "length"}),
        RESPONSE.model_copy(update={"status": "incomplete"}),
        GEMINI.candidates[0].model_copy(update={"finish_reason": gemini.FinishReason.MAX_TOKENS}),
    ],
)
def test_no_call_runs_from_a_reply_that_ended_early_and_each_is_answered(response):
    found = read_tool_calls(response)
    assert found.calls == [] and json.dumps(found.replies([])).count("Not run") == 2


def test_a_finished_reply_is_known_in_each_providers_words():
    endings = [
        MESSAGE.model_copy(update={"stop_reason": "tool_use"}),
        CHAT.choices[0].model_dump() | {"stop_reason": 128008},
        RESPONSE.model_copy(update={"status": "completed"}),
        GEMINI.candidates[0].model_copy(update={"finish_reason": gemini.FinishReason.STOP}),
    ]
    assert [len(read_tool_calls(each).calls) for each in endings] == [2] * 4


def test_broken_arguments_are_passed_on_for_admission_to_judge():
    calls = [{"id": "a", "function": {"name": "t", "arguments": text}} for text in ('{"n": ', "")]
    assert [call.arguments for call in read_tool_calls({"tool_calls": calls}).calls] == ['{"n": ', {}]


@pytest.mark.parametrize(
    "message",
    [
        None,
        [],
        {"role": "assistant", "name": "bot", "content": "Done."},
        chat.ChatCompletionMessage(role="assistant", content="Done."),
        gemini.GenerateContentResponse(),
        MESSAGE.content[:2],
    ],
)
def test_a_message_without_calls_needs_no_reply(message):
    found = read_tool_calls(message)
    assert (found.calls, found.replies([])) == ([], [])


@pytest.mark.parametrize(
    "message", ["Done.", object(), {"tool_calls": [{"type": "tool_call", "name": "t", "args": {}}]}]
)
def test_something_else_is_refused_rather_than_read_as_no_calls(message):
    with pytest.raises(TypeError, match="OpenAI, Anthropic or Gemini"):
        read_tool_calls(message)


def test_each_call_needs_its_result():
    with pytest.raises(ValueError, match="2 tool calls"):
        read_tool_calls(CHAT).replies(RESULTS[:1])
