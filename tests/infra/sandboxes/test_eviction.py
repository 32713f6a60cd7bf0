"""The choice of what to evict, and the sizes that it goes by."""

from hypothesis import given
from hypothesis import strategies as st

from megaflow.infra.images.eviction import Held, victims, weight
from megaflow.infra.images.layers import sizes_in


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 9), st.booleans()), max_size=12), st.integers(1, 80))
def test_the_oldest_idle_images_go_and_no_more_than_must(drawn, budget):
    images = {
        str(age): Held({f"base{base}": 10, str(age): size}, age, is_busy=is_busy)
        for age, (base, size, is_busy) in enumerate(drawn)
    }
    idle = [name for name, image in images.items() if not image.is_busy]
    chosen = victims(images, (), budget)

    def fits(gone):
        return weight(image.layers for name, image in images.items() if name not in gone) <= budget

    assert chosen == idle[: len(chosen)]
    assert fits(chosen) or chosen == idle
    assert not chosen or not fits(chosen[:-1])


def test_a_prefetch_that_cannot_fit_goes_before_any_idle_image():
    images = {"idle": Held({"a": 3}, 1), "busy": Held({"b": 5}, 2, is_busy=True)}
    assert victims(images | {"ahead": Held({"c": 6}, 3, is_awaited=True)}, (), 10) == ["ahead"]
    assert victims(images | {"ahead": Held({"c": 5}, 3, is_awaited=True)}, (), 10) == ["idle"]


def test_an_image_goes_after_those_that_are_built_on_it():
    base = Held({"a": 5}, 1)
    assert victims({"base": base, "top": Held({"a": 5, "b": 1}, 2, "base")}, (), 1) == ["top", "base"]
    assert victims({"base": base, "top": Held({"a": 5, "b": 1}, 2, "base", is_busy=True)}, (), 1) == []


def test_sizes_skip_the_steps_that_made_no_layer():
    steps = [
        ("ADD x /", 70),
        ('/bin/sh -c #(nop)  CMD ["bash"]', 0),
        ("WORKDIR /a", 0),
        ("RUN make", 9),
        ("ENV A=1", 0),
    ]
    assert sizes_in([{"CreatedBy": step, "Size": size} for step, size in steps], 3) == [70, 0, 9]
    assert sizes_in([], 2) == []
