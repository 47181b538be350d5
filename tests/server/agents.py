"""One agent in each protocol, on its official client. Each checks every body and event against the client's types."""

import json

import anthropic
import openai
import pydantic
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.conftest import KEY

SYSTEM, QUESTION = "Be brief.", "What do they weigh?"
SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}, "count": {"type": "integer"}}}
FUNCTION = {"name": "weigh", "description": "In grams."}


def events_of(text):
    """Each is named by its type, if it has one."""
    for lines in filter(None, (block.splitlines() for block in text.split("\n\n"))):
        fields = dict(line.split(": ", 1) for line in lines)
        if fields.get("data", "[DONE]") != "[DONE]":
            event = json.loads(fields["data"])
            assert event.get("type") == fields.get("event")
            yield event


def validated(types, library):
    """An HTTP client that reads each response whole, and keeps its body or its events in `seen`."""
    whole, streamed = map(pydantic.TypeAdapter, types)

    def check(response):
        response.read()
        if response.is_success and response.url.path.endswith(("completions", "messages", "responses")):
            stream = "event-stream" in response.headers["content-type"]
            http.seen = list(events_of(response.text)) if stream else [response.json()]
            for each in http.seen:
                if each.get("type") != "ping":
                    (streamed if stream else whole).validate_json(json.dumps(each), strict=True)

    http = library.DefaultHttpxClient(trust_env=False, event_hooks={"response": [check]})
    return http


class ChatAgent:
    """`ask` gives the reasoning, the text, the calls, and the prompt's tokens in all and from the cache."""

    library, types, path = openai, (ChatCompletion, ChatCompletionChunk), "/v1"

    def __init__(self, server, streamed, key=KEY):
        self.http, self.streamed = validated(self.types, self.library), streamed
        kind = anthropic.Anthropic if self.library is anthropic else openai.OpenAI
        self.client = kind(
            base_url=server.url + self.path, api_key=key, max_retries=0, timeout=120, http_client=self.http
        )
        self.history = [{"role": "user", "content": QUESTION}]

    def ask(self, script, **fields):
        tools = [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}]
        request = {"model": "tiny", "messages": [{"role": "system", "content": SYSTEM}, *self.history], "tools": tools}
        request |= {"user": json.dumps(script), **fields}
        if self.streamed:
            state, options = ChatCompletionStreamState(), {"include_usage": True}
            for chunk in self.client.chat.completions.create(**request, stream=True, stream_options=options):
                state.handle_chunk(chunk)
        self.last = (
            state.current_completion_snapshot if self.streamed else self.client.chat.completions.create(**request)
        )
        self.history.append(message := self.last.choices[0].message)
        calls = [
            (call.id, call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()
        ]
        usage = self.last.usage.prompt_tokens, self.last.usage.prompt_tokens_details.cached_tokens
        return getattr(message, "reasoning", ""), message.content or "", calls, usage

    def answer(self, results):
        self.history += [{"role": "tool", "tool_call_id": id, "content": text} for id, text in results]


class MessagesAgent(ChatAgent):
    library, types, path = anthropic, (anthropic.types.Message, anthropic.types.RawMessageStreamEvent), ""

    def request(self):
        system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1;", SYSTEM)]
        tool = FUNCTION | {"input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}
        return {"model": "tiny", "system": system, "messages": self.history, "tools": [tool]}

    def ask(self, script, **fields):
        request = self.request() | {"max_tokens": 9999, "metadata": {"user_id": json.dumps(script)}, **fields}
        if self.streamed:
            with self.client.messages.stream(**request) as stream:
                self.last = stream.get_final_message()
        else:
            self.last = self.client.messages.create(**request)
        self.history.append({"role": "assistant", "content": (blocks := self.last.content)})
        calls = [(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]
        texts = (
            "".join(getattr(block, kind) for block in blocks if block.type == kind) for kind in ("thinking", "text")
        )
        cached = self.last.usage.cache_read_input_tokens
        return *texts, calls, (self.last.usage.input_tokens + cached, cached)

    def answer(self, results):
        blocks = [
            {"type": "tool_result", "tool_use_id": id, "content": [{"type": "text", "text": text}]}
            for id, text in results
        ]
        self.history.append({"role": "user", "content": blocks})


class ResponsesAgent(ChatAgent):
    types = Response, ResponseStreamEvent

    def ask(self, script, **fields):
        request = {"model": "tiny", "instructions": SYSTEM, "input": self.history, "store": False}
        request |= {
            "tools": [{"type": "function", **FUNCTION, "parameters": SCHEMA}],
            "user": json.dumps(script),
            **fields,
        }
        if self.streamed:
            with self.client.responses.stream(**request) as stream:
                self.last = list(stream)[-1].response
        else:
            self.last = self.client.responses.create(**request)
        self.history += (items := self.last.output)
        calls = [
            (each.call_id, each.name, json.loads(each.arguments)) for each in items if each.type == "function_call"
        ]
        reasoning = "".join(each.content[0].text for each in items if each.type == "reasoning")
        usage = self.last.usage.input_tokens, self.last.usage.input_tokens_details.cached_tokens
        return reasoning, self.last.output_text, calls, usage

    def answer(self, results):
        self.history += [{"type": "function_call_output", "call_id": id, "output": text} for id, text in results]


AGENTS = [ChatAgent, MessagesAgent, ResponsesAgent]
