"""States are written in place, and no program may be able to tell."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from coremill import CoremillError
from coremill.engines.select import select_engine
from tests.support.programs import INT32, Sketch

SIZE = 4


def cache_writer(size=SIZE, name="cache"):
    sketch = Sketch()
    state, value = sketch.state(name, (size,)), sketch.input("value", (1,))
    at = sketch.input("at", (1,), INT32)
    end = sketch.op("add", (1,), INT32, x=at, y=1)
    sketch.write(
        state, sketch.op("slice_update", (size,), x=sketch.read(state), update=value, begin=at, end=end)
    )
    return sketch.returns(
        start=sketch.op("slice_by_index", (SIZE,), x=sketch.read(state), begin=[0], end=[SIZE])
    )


def test_a_state_starts_at_zero_and_serves_another_package(tmp_path):
    first, second = (cache_writer().model(tmp_path, "auto") for _ in range(2))
    state = first.make_state()
    earlier = first.predict({"value": [5], "at": [1]}, state)["start"]
    later = second.predict({"value": [7], "at": [3]}, state)["start"]
    assert (earlier.tolist(), later.tolist()) == ([0, 5, 0, 0], [0, 5, 0, 7])
    assert first.predict({"value": [1], "at": [0]}, first.make_state())["start"].tolist() == [1, 0, 0, 0]


def test_the_host_can_read_and_write_a_state(tmp_path):
    model = cache_writer().model(tmp_path)
    state = model.make_state()
    state.write_state("cache", np.array([1, 2, 3, 2049]))
    model.predict({"value": [9], "at": [0]}, state)
    assert state.read_state("cache").tolist() == [9, 2, 3, 2048]
    with pytest.raises(CoremillError, match=r"fp16 \[4\], but was given shape \[2\]"):
        state.write_state("cache", np.zeros(2))


def test_writing_one_row_copies_no_state(tmp_path):
    model = cache_writer(1 << 22).model(tmp_path)
    state = model.make_state()
    model.predict({"value": [1], "at": [0]}, state)
    tracemalloc.start()
    model.predict({"value": [2], "at": [1]}, state)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20


def test_a_missing_or_foreign_state_is_refused(tmp_path):
    model, given = cache_writer().model(tmp_path), {"value": [1], "at": [0]}
    with pytest.raises(CoremillError, match=r"keeps state \(cache\).*make_state"):
        model.predict(given)
    with pytest.raises(CoremillError, match="holds no 'cache', only: other"):
        model.predict(given, cache_writer(name="other").model(tmp_path).make_state())
    with pytest.raises(CoremillError, match=r"declared as fp16 \[4\], but the one given is fp16 \[8\]"):
        model.predict(given, cache_writer(8).model(tmp_path).make_state())


def test_a_write_past_the_end_is_an_error_that_names_the_op(tmp_path):
    model = cache_writer().model(tmp_path)
    with pytest.raises(CoremillError, match=r"op slice_update .*the slice has \[0\]"):
        model.predict({"value": [1], "at": [SIZE]}, model.make_state())


ACTIONS = st.tuples(
    st.sampled_from(["read", "write", "update", "update state", "reverse", "cast", "add"]),
    *[st.integers(0, 11)] * 3,
)


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(ACTIONS, max_size=14), st.sets(st.integers(0, 30), min_size=1, max_size=3))
@example([("read", 0, 0, 0), ("cast", 0, 0, 0), ("update state", 0, 0, 2)], {2})
@example([("read", 0, 0, 0), ("reverse", 0, 0, 0), ("write", 0, 2, 0)], {2})
def test_any_mix_of_reads_views_and_writes_behaves_as_copies_would(actions, kept):
    sketch = Sketch()
    states = [sketch.state(name, (SIZE,)) for name in "ab"]
    contents = {states[0]: [10, 20, 30, 40], states[1]: [-1, -2, -3, -4]}
    initial, values = dict(contents), {sketch.input("x", (SIZE,)): [1, 2, 3, 4]}

    def read(state):
        values[result := sketch.read(state)] = contents[state]
        return result

    def write(state, data):
        sketch.write(state, data)
        contents[state] = values[data]

    def update(x, y):
        head = sketch.op("slice_by_index", (2,), x=y, begin=[0], end=[2])
        result = sketch.op("slice_update", (SIZE,), x=x, update=head, begin=[1], end=[3])
        values[result] = [values[x][0], *values[y][:2], values[x][3]]
        return result

    for action, which, *picks in actions:
        state, (x, y) = states[which % 2], (list(values)[-1 - pick % len(values)] for pick in picks)
        match action:
            case "read":
                read(state)
            case "write":
                write(state, x)
            case "update":
                update(x, y)
            case "update state":
                write(state, update(read(state), y))
            case "reverse":
                values[sketch.op("reverse", (SIZE,), x=x)] = values[x][::-1]
            case "cast":
                values[sketch.op("cast", (SIZE,), x=x, dtype="fp16")] = values[x]
            case "add":
                values[sketch.op("add", (SIZE,), x=x, y=y)] = np.add(values[x], values[y]).tolist()
    sketch.function.outputs = list(dict.fromkeys(list(values)[n % len(values)] for n in kept))
    executable = select_engine("portable").prepare(sketch.function)
    state = executable.make_state()
    for declared, start in initial.items():
        state.write_state(declared.name, start)
    outputs = executable.run({"x": [1, 2, 3, 4]}, state)
    assert [output.tolist() for output in outputs.values()] == [values[v] for v in sketch.function.outputs]
    assert [state.read_state(declared.name).tolist() for declared in states] == list(contents.values())
