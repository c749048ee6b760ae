import asyncio
import contextlib
import itertools

import pytest

import casi
from harness.servers import wait_until
from tests.client.scripted import ScriptedServer, group, groups, hold, ids, result


@pytest.fixture
def scripted():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
async def client(scripted):
    async with casi.AsyncClient(scripted.address, timeout=30, window=10) as client:
        yield client


async def test_single_calls(client):
    results = await asyncio.gather(*map(client.assign, groups(200)))
    assert [each.id for each in results] == ids(200)
    assert (await client.values(group(0))).tolist() == [7]
    assert await client.plan(group(0)) == 3
    assert (await client.describe()).evaluator == "scripted@1"


async def test_streams_of_plain_iterables(client):
    assert [each.id async for each in client.stream(groups(200))] == ids(200)
    assert [each async for each in client.stream([])] == []
    assert [each.tolist() async for each in client.stream_values(groups(1))] == [[7]]
    bad, good = [each async for each in client.stream_plans([1, group(0)], return_exceptions=True)]
    assert (type(bad), good) == (casi.InvalidInputError, 3)


async def test_a_source_may_wait_for_the_previous_result(client):
    names = asyncio.Queue()
    names.put_nowait(0)

    async def source():
        while (name := await names.get()) < 5:
            yield group(name)
        raise KeyError("in the source")

    results = client.stream(source())
    for index in range(5):
        assert (await anext(results)).id == str(index)
        names.put_nowait(index + 1)
    with pytest.raises(KeyError, match="in the source"):
        await anext(results)


async def test_the_window_is_bounded_and_closing_cancels_it(scripted, client):
    scripted.answer = lambda request: result(request) if request.group.id == "0" else None
    pulled = itertools.count()
    async with contextlib.aclosing(client.stream(map(group, pulled))) as results:
        await anext(results)
        await asyncio.to_thread(wait_until, lambda: len(scripted.requests) == 11)
    await asyncio.to_thread(wait_until, lambda: len(scripted.cancelled) == 10)
    assert next(pulled) == 11


async def test_cancelling_a_task_cancels_its_group(scripted, client):
    scripted.answer = hold
    task = asyncio.create_task(client.assign(group(0)))
    (request,) = await asyncio.to_thread(wait_until, lambda: scripted.requests)
    task.cancel()
    assert await asyncio.to_thread(wait_until, lambda: scripted.cancelled) == [request.token]
    assert task.cancelled()


async def test_lone_calls_take_turns_in_a_window_and_are_cancelled_apart(scripted, client):
    scripted.answer = hold
    tasks = [asyncio.create_task(client.assign(each)) for each in groups(20)]
    await asyncio.to_thread(wait_until, lambda: len(scripted.requests) == 10)
    first = scripted.requests
    assert {each.group.id for each in first} == set(ids(10))
    odd = {each.token for each in first if int(each.group.id) % 2}
    scripted.answer = result
    for task in tasks[1::2]:
        task.cancel()
    await asyncio.to_thread(wait_until, lambda: set(scripted.cancelled) == odd)
    for request in first:
        if request.token not in odd:
            scripted.reply(result(request))
    assert [each.id for each in await asyncio.gather(*tasks[::2])] == ids(20)[::2]


async def test_a_stream_that_is_getting_answers_does_not_time_out(scripted):
    async def answer_backwards():
        await asyncio.to_thread(wait_until, lambda: len(scripted.requests) == 15)
        for request in sorted(scripted.requests, key=lambda each: -int(each.group.id)):
            await asyncio.sleep(0.2)
            scripted.reply(result(request))

    scripted.answer = hold
    answering = asyncio.create_task(answer_backwards())
    async with casi.AsyncClient(scripted.address, timeout=2) as client:
        assert [each.id async for each in client.stream(groups(15))] == ids(15)
    await answering


async def test_a_deadline(scripted):
    scripted.answer = hold
    async with casi.AsyncClient(scripted.address, timeout=0.2) as client:
        with pytest.raises(casi.UnavailableError, match=r"timeout of 0\.2 s"):
            await client.assign(group(0))


def test_one_client_serves_successive_event_loops(scripted):
    client = casi.AsyncClient(scripted.address)
    assert [asyncio.run(client.assign(each)).id for each in groups(2)] == ids(2)
    asyncio.run(client.close())
