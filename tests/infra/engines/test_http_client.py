import asyncio
import tracemalloc

SIZE = 4_000_000


async def test_a_request_states_its_length_and_is_not_kept_while_its_answer_is_awaited(link_to):
    heads, has_arrived, may_answer = [], asyncio.Event(), asyncio.Event()

    async def serve(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        left = SIZE + 2
        while left:
            left -= len(await reader.read(min(left, 65536)))
        has_arrived.set()
        await may_answer.wait()
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok")
        writer.close()

    async with asyncio.timeout(60), await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        link = link_to(None, "key", url)
        text = "a" * SIZE
        tracemalloc.start()
        try:
            posting = asyncio.create_task(link.post(url, text))
            await has_arrived.wait()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        may_answer.set()
        assert await posting == b"ok"

    assert f"Content-Length: {SIZE + 2}\r\n".encode() in heads[0] and b"chunked" not in heads[0]
    assert held < SIZE / 2
