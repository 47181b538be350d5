"""An agent's loop through each protocol, for each format of reply."""

import json
import re

import pytest

from minimax_jax.chat.formats import M1, M2, M3, detect_format
from minimax_jax.chat.formats.m3_elements import CLOSE, OPEN
from tests.chat.helpers import source_of
from tests.server.agents import AGENTS, QUESTION, MessagesAgent
from tests.server.conftest import running
from tests.support import exhaustive


def written(format, reasoning, text, calls):
    """A reply as the model writes it."""

    def call(arguments):
        if format is M1:
            return json.dumps({"name": "weigh", "arguments": arguments}) + "\n"
        if format is M2:
            inside = "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in arguments.items())
            return f'<invoke name="weigh">\n{inside}</invoke>\n'
        inside = "".join(f"{OPEN}{key}>{value}{CLOSE}{key}>" for key, value in arguments.items())
        return f'{OPEN}invoke name="weigh">{inside}{CLOSE}invoke>'

    line = "\n" * format.padded
    thought = (format.think[0] + line) * (format is not M2) + reasoning + line + format.think[1] + 2 * line
    return thought + text + (format.calls[0] + line + "".join(map(call, calls)) + format.calls[1]) * bool(calls)


@pytest.mark.slow
@pytest.mark.parametrize("template", ["M2 stand-in", "M3 stand-in", *exhaustive("M1 stand-in", "m1", "m2", "m3")])
def test_three_rounds_of_parallel_calls_give_one_prompt_in_every_protocol(folder, template):
    format, prompts = detect_format(source := source_of(template)), []
    assert format in (M1, M2, M3)
    with running(folder, "--chat-template", source, "--max-model-len", 8192) as server:
        server.wait_until_ready()
        for number, (kind, streamed) in enumerate((kind, streamed) for kind in AGENTS for streamed in (False, True)):
            agent, before, logged = kind(server, streamed, key=f"agent {number}"), 0, len(server.log)
            for round in range(4):
                arguments = [{"item": f"pear {round}", "count": round}, {"item": "7"}] * (round < 3)
                text = "" if round % 2 == 0 else f"Step {round}."
                if kind is MessagesAgent:
                    counted = agent.client.messages.count_tokens(**agent.request()).input_tokens
                script = {"say": written(format, f"Thought {round}.", text, arguments), "show": True}
                reasoning, content, calls, (prompt, cached) = agent.ask(script)
                assert (reasoning, content) == (f"Thought {round}.", text)
                assert [call[1:] for call in calls] == [("weigh", each) for each in arguments]
                assert cached >= before // 128 * 128 and bool(cached) == bool(round)  # noqa: PT018
                assert kind is not MessagesAgent or counted == prompt
                agent.answer([(id, f"{place}{round} g") for place, (id, _, _) in enumerate(calls)][::-1])
                before = prompt - 1
            prompts.append([json.loads(each) for each in re.findall(r"Prompt: (.*)", server.log[logged:])])
    assert len(prompts[0]) == 4
    assert all(each == prompts[0] for each in prompts)
    last = bytes(token for token in prompts[0][-1] if token < 256).decode()
    assert re.search(f"Be brief.*{QUESTION}.*Thought 0.*pear 0.*00 g.*10 g.*Thought 2.*12 g", last, re.DOTALL)
