import re

from hypothesis import given
from hypothesis import strategies as st

from megaflow.consumers.environment.queries import LEFT_OUT, Queries
from megaflow.domain.rollout.prompts import _of_program
from megaflow.domain.rollout.steps import Step
from megaflow.schemas.models import Prompt, Sampling

TOOL = {"type": "function", "function": {"name": "bash"}}


def user(content):
    return {"role": "user", "content": content}


def queries_of(*prompts, exit_code=None):
    queries = Queries(exit_code)
    return [queries.next(step, prompt, Sampling(), 0) for step, prompt in enumerate(prompts, 1)]


def rebuilt(queries):
    steps = [Step("", query=query) for query in queries]
    return [_of_program(steps[:count], query).prompt for count, query in enumerate(queries)]


conversations = st.lists(st.sampled_from("abc").map(user), min_size=1, max_size=5)
prompts = st.builds(Prompt, messages=conversations, tools=st.sampled_from([[], [TOOL]]), options=st.just({}))


@given(st.lists(prompts, max_size=15))
def test_the_worker_rebuilds_each_prompt_from_its_queries(sent):
    assert rebuilt(queries_of(*sent)) == sent


def test_a_growing_conversation_is_logged_once():
    messages = [user(str(number)) for number in range(100)]

    queries = queries_of(*(Prompt(messages=messages[:count], tools=[TOOL]) for count in range(1, 101)))

    assert [message for query in queries for message in query.messages] == messages
    assert [query.tools for query in queries] == [[TOOL]] + [None] * 99


def test_a_cache_marker_that_moves_rewrites_no_history_and_still_reaches_the_model():
    marker = {"cache_control": {"type": "ephemeral"}}
    first, second = (user([{"type": "text", "text": text} | marker]) for text in "ab")

    queries = queries_of(Prompt(messages=[first]), Prompt(messages=[user("a"), second]))

    assert queries[1].kept == 1
    assert rebuilt(queries)[1].messages == [user("a"), user("b") | marker]


def test_a_sandbox_cannot_have_the_models_maker_fetch_anything():
    inline, remote = ({"type": "image_url", "image_url": {"url": url}} for url in ("data:,", "https://example.com/"))
    own, search = {"type": "bash_20250124", "name": "bash"}, {"type": "web_search_20250305", "name": "web_search"}
    options = {"anthropic": {"mcp_servers": [{"url": "https://example.com/"}], "tools": [own, search]}}

    (query,) = queries_of(Prompt(messages=[user([inline, remote])], options=options))

    assert (query.messages, query.options) == ([user([inline, LEFT_OUT])], {"anthropic": {"tools": [own]}})


def test_only_exit_codes_tell_two_replays_apart():
    def shape(text):
        prompt = Prompt(messages=[{"role": "tool", "tool_call_id": "call", "content": text}])
        return queries_of(prompt, exit_code=re.compile(r"exit (\d+)"))[0].shape

    assert shape("exit 0 on monday") == shape("exit 0 on tuesday") != shape("exit 1 on monday")


def test_a_malformed_call_that_a_program_sends_back_cannot_have_the_server_refuse_the_rollout():
    calls = [{"id": "a", "function": {"name": "bash", "arguments": it}} for it in ('{"cut', "[]", '{"a": 1}')]

    (query,) = queries_of(Prompt(messages=[{"role": "assistant", "content": "", "tool_calls": calls}]))

    assert [it["function"]["arguments"] for it in query.messages[0]["tool_calls"]] == ["{}", "{}", '{"a": 1}']


def test_a_program_is_resumable_until_something_else_calls_its_endpoint():
    queries = Queries(None, is_resumable=True)
    prompts = [Prompt(messages=list(map(user, texts))) for texts in ("a", "ab", "x", "abc")]

    made = [queries.next(step, prompt, Sampling(), 0) for step, prompt in enumerate(prompts, 1)]

    assert [it.is_resumable for it in made] == [True, True, False, False]
