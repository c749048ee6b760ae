import asyncio
import functools
import inspect

import numpy as np
import pytest

import casi
from casi.tools import is_search_tool


@casi.search_tool
def search(query: str, page: int = 1) -> casi.Action:
    """Searches."""
    if query == "slow":
        raise TimeoutError
    found = {"tents": (np.array([3, -1]), ["Tents are light.", None])}.get(query, ([], []))
    return casi.Action(keys=found[0], texts=found[1])


def test_the_tool_looks_and_works_as_a_plain_one_that_returns_text():
    assert (search("tents"), search("socks")) == ("[3] Tents are light.", "No results.")
    assert (search.__name__, search.__doc__) == ("search", "Searches.")
    assert search.__annotations__ == {"query": str, "page": int, "return": str}


def test_calls_are_kept_with_their_arguments_and_a_failed_one_found_nothing():
    calls = casi.ToolCalls()
    search("before")
    with calls.after([1, 2]):
        search("tents", page=2)
        with pytest.raises(TimeoutError):
            search(query="slow")
        with pytest.raises(TypeError):
            search(q="tents")
    search("after")
    assert [(str(c), c.position, c.failed, tuple(c.found[0].keys)) for c in calls] == [
        ("search(query='tents', page=2)", 2, False, (3,)),
        ("search(query='slow')", 2, True, ()),
        ("search(q='tents')", 2, True, ()),
    ]
    assert "light" not in repr(calls)


async def test_concurrent_rollouts_keep_their_own_calls_and_an_inner_search_is_not_counted():
    class Library:
        @casi.search_tool
        async def look_up(self, query):
            await asyncio.sleep(0)
            return search(query).upper(), casi.Action(keys=[query])

    async def roll_out(query):
        calls = casi.ToolCalls()
        with calls.after([1]):
            return await Library().look_up(query), list(map(str, calls))

    assert inspect.iscoroutinefunction(Library().look_up)
    assert await asyncio.gather(roll_out("tents"), roll_out("socks")) == [
        ("[3] TENTS ARE LIGHT.", ["look_up(query='tents')"]),
        ("NO RESULTS.", ["look_up(query='socks')"]),
    ]


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ("text", "not str"),
        (["text"], "not str"),
        (casi.Action("", "a", texts=[]), "one dimension"),
        (casi.Action(keys=["a"], texts=[{"title": "Tents"}]), "a text is a string, not a dict"),
    ],
)
def test_a_tool_that_returns_something_else_is_told_so(result, cause):
    with pytest.raises(casi.InvalidInputError, match=f"must return a casi.Action.*{cause}"):
        casi.search_tool(lambda: result)()


def test_texts_may_be_bytes_or_missing_as_stores_and_tables_give_them():
    found = casi.Action(keys=[1, 2, 3], texts=["café".encode(), float("nan"), "tea"])
    assert casi.search_tool(lambda: found)() == "[1] café\n[2]\n[3] tea"


def test_each_kind_of_failure_in_a_rollout_is_logged_once(caplog):
    divide = casi.search_tool(lambda by: 1 / by)
    with casi.ToolCalls().after([1]):
        for by in 0, 0, "two":
            with pytest.raises((ZeroDivisionError, TypeError)):
                divide(by)
    assert len(caplog.messages) == 2
    assert "(by=0) raised ZeroDivisionError('division by zero')" in caplog.messages[0]


def test_a_cache_belongs_under_the_mark_where_it_hides_no_call():
    class Library:
        @classmethod
        @casi.search_tool
        @functools.cache
        def look_up(cls, query):
            return casi.Action(keys=[query])

    calls = casi.ToolCalls()
    with calls.after([1]):
        Library.look_up("tents"), Library.look_up("tents")
    assert list(map(str, calls)) == ["look_up(query='tents')"] * 2
    assert is_search_tool(Library.look_up)
    assert not is_search_tool(len)
    with pytest.raises(casi.InvalidInputError, match="above the other decorators of search"):
        is_search_tool(functools.cache(search))
