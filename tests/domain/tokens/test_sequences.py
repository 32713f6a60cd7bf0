from base64 import b64decode, b64encode

from hypothesis import given
from hypothesis import strategies as st

from megaflow.domain.tokens.sequences import as_delta, merges, routed_experts, samples, sequence
from megaflow.schemas.tokens import Experts, Tokens


def record(*exchanges):
    """Each token's row of experts is the token itself, and its logprob is minus it."""
    calls = []
    for prompt, output in exchanges:
        rows = b"".join(token.to_bytes(2, "little") for token in (prompt + output)[:-1])
        experts = Experts(start=0, width=1, data=b64encode(rows).decode())
        logprobs = [-token for token in output]
        whole = Tokens(prompt_ids=prompt, output_ids=output, logprobs=logprobs, logprobs_kind="raw", experts=experts)
        calls.append(as_delta(whole, calls))
    return calls


def test_calls_merge_while_each_prompt_extends_the_last():
    (sample,) = samples(record(([1, 2], [3]), ([1, 2, 3, 4], [5, 6])))

    assert sample.input_ids == [1, 2, 3, 4, 5, 6]
    assert sample.sampled_in == [0, 0, 1, 0, 2, 2]
    assert sample.logprobs == [0, 0, -3, 0, -5, -6]


def test_dropped_reasoning_starts_a_sample_and_only_the_difference_is_stored():
    calls = record(([1, 2], [9, 3]), ([1, 2, 3, 4], [5]))

    assert (calls[1].shared, calls[1].prompt_ids) == (2, [3, 4])
    assert [(it.input_ids, it.sampled_in) for it in samples(calls)] == [
        ([1, 2, 9, 3], [0, 0, 1, 1]),
        ([1, 2, 3, 4, 5], [0, 0, 0, 0, 2]),
    ]


def test_an_agent_goes_on_with_its_own_sample_after_a_sub_agent():
    calls = record(([1, 2], [3]), ([1, 7], [8]), ([1, 7, 8, 7], [8]), ([1, 2, 3, 4], [5]))

    assert merges(calls) == [[1, 4], [2, 3]]


def test_two_calls_that_extend_the_same_one_do_not_both_train_it():
    calls = record(([1], [2]), ([1, 2, 3], [4]), ([1, 2, 5], [6]))

    assert [it.sampled_in for it in samples(calls)] == [[0, 1, 0, 2], [0, 0, 0, 3]]


ids = st.lists(st.integers(1, 3), min_size=1, max_size=4)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 3), ids, ids), min_size=1, max_size=14))
def test_any_history_gives_back_what_each_call_saw_and_trains_each_sampled_token_once(moves):
    exchanges = []
    for back, cut, added, output in moves:
        earlier = [*exchanges[-1 - back][0], *exchanges[-1 - back][1]] if back < len(exchanges) else []
        exchanges.append((earlier[: len(earlier) - cut] + added, output))
    calls = record(*exchanges)
    made = list(samples(calls))

    for step, (prompt, output) in enumerate(exchanges, 1):
        assert sequence(calls, step) == prompt + output
        assert list(b64decode(routed_experts(calls, step).data)[::2]) == (prompt + output)[:-1]
        (sample,) = [it for it in made if step in it.sampled_in]
        start = sample.sampled_in.index(step)
        assert (sample.input_ids[:start], sample.sampled_in.count(step)) == (prompt, len(output))
        assert sample.input_ids[start : start + len(output)] == output
        assert len(sample.input_ids) == len(sample.sampled_in) == len(sample.logprobs)
