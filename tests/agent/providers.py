"""Stand-ins for the servers that speak Chat Completions with rules of their own.

Each stands in front of a `ScriptedModel`. It refuses what the provider is documented to refuse, and
rewrites the model's reasoning into the provider's form.
"""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class StandIn(ThreadingHTTPServer):
    path = "/v1"

    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model, self.bodies, self.refusals = model, [], []
        self.url = f"http://127.0.0.1:{self.server_port}{self.path}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def problems(self, body):
        return []

    def rewrite(self, delta):
        """Changes a streamed piece in place."""

    def rewrite_ending(self, choice):
        """Changes the last piece in place."""

    def loaded_models(self):
        return None


def replies_with_calls(body):
    return [each for each in body["messages"] if each.get("tool_calls")]


class OpenAI(StandIn):
    """Its current reasoning models take function tools only on the Responses API."""

    def problems(self, body):
        if "messages" in body and body.get("tools") and body.get("reasoning_effort") != "none":
            yield "Function tools with reasoning_effort are not supported. Please use /v1/responses instead."
        if "max_tokens" in body:
            yield "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."


class OpenRouter(StandIn):
    path = "/api/v1"
    detail = (("type", "reasoning.encrypted"), ("data", "c2VhbGVk"), ("format", "google-gemini-v1"))

    def problems(self, body):
        for message in replies_with_calls(body):
            if not any(
                dict(self.detail).items() <= each.items() for each in message.get("reasoning_details", ())
            ):
                yield "Gemini models require OpenRouter reasoning details to be preserved in each request."

    def rewrite(self, delta):
        if thought := delta.pop("reasoning_content", None):
            delta["reasoning"] = thought
        for call in delta.get("tool_calls", ()):
            if call.get("id"):
                delta["reasoning_details"] = [dict(self.detail, id=call["id"], index=0)]

    def rewrite_ending(self, choice):
        choice["native_finish_reason"] = choice["finish_reason"]
        if choice["finish_reason"] == "max_tokens":
            choice["finish_reason"] = "tool_calls"


class Mistral(StandIn):
    def problems(self, body):
        for name in body.keys() & {"max_completion_tokens", "store", "user"}:
            yield f"Extra inputs are not permitted: {name}"
        for call in (call for each in replies_with_calls(body) for call in each["tool_calls"]):
            if not re.fullmatch("[a-zA-Z0-9]{9}", call["id"]):
                yield f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9."
        if "tool user" in " ".join(each["role"] for each in body["messages"]):
            yield "Unexpected role 'user' after role 'tool'"

    def rewrite(self, delta):
        delta.pop("refusal", None)
        if thought := delta.pop("reasoning_content", None):
            delta["content"] = [{"type": "thinking", "thinking": [{"type": "text", "text": thought}]}]
        elif text := delta.get("content"):
            delta["content"] = [{"type": "text", "text": text}]
        for call in delta.get("tool_calls", ()):
            call["function"].setdefault("name", "")
            if "id" in call:
                call["id"] = call["id"].removeprefix("call_")[:9]


class DeepSeek(StandIn):
    def problems(self, body):
        if body.get("response_format", {}).get("type") == "json_schema":
            yield "This response_format type is unavailable now"
        if "max_completion_tokens" in body:  # DeepSeek ignores it, and would write without a limit
            yield "The limit is called max_tokens."
        # Its guide asks this of every reply, but pydantic-ai found that earlier turns pass without.
        if not all("reasoning_content" in each for each in replies_with_calls(body)):
            yield "The reasoning_content in the thinking mode must be passed back to the API."


class Ollama(StandIn):
    """It refuses nothing, and tells the size at which it cuts a prompt only in its list of loaded models."""

    context_length = 4096

    def rewrite(self, delta):
        if thought := delta.pop("reasoning_content", None):
            delta["reasoning"] = thought

    def loaded_models(self):
        return {"models": [{"name": "qwen3:latest", "context_length": self.context_length}]}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        loaded = self.server.loaded_models() if self.path == "/api/ps" else None
        self.send(200 if loaded else 404, "application/json", json.dumps(loaded))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.bodies.append(body)
        known = self.path in (f"{server.path}/chat/completions", f"{server.path}/responses")
        if problem := next(iter(server.problems(body) if known else [f"No route {self.path}"]), None):
            server.refusals.append(problem)
            return self.send(400, "application/json", json.dumps({"error": {"message": problem}}))
        key = {"Authorization": self.headers["Authorization"]}
        body = body | {"stream_options": {"include_usage": True}}  # Mistral reports usage unasked
        reply = httpx.post(server.model.url + self.path, json=body, headers=key, trust_env=False)
        text = re.sub(r'(?<=data: )\{"id": "chatcmpl.*', lambda line: self.rewritten(line[0]), reply.text)
        return self.send(reply.status_code, reply.headers["Content-Type"], text)

    def rewritten(self, line):
        chunk = json.loads(line)
        for choice in chunk["choices"]:
            # These two belong to Gemini's own compatible API.
            for call in choice["delta"].get("tool_calls", ()):
                if call.pop("extra_content", None):
                    call["id"] = call["id"].removesuffix("_thought")
            self.server.rewrite(choice["delta"])
            if choice["finish_reason"]:
                self.server.rewrite_ending(choice)
        return json.dumps(chunk)

    def send(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
