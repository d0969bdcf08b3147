"""Ends TLS in front of PostgreSQL with full-sized records, as some poolers do."""

import asyncio
import contextlib
import ssl
import threading

from authority import Authority
from harness import PATIENCE

RECORD_BYTES = 16384
# After these messages the server waits: ready for a query, and a request to log in.
LAST_MESSAGES = b"Z", b"R"


async def _requests(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()


async def _replies(reader, writer, padding):
    """Each reply ends with a full record, which libpq cannot take in one read."""
    reply = b""
    while True:
        head = await reader.readexactly(5)
        body = await reader.readexactly(int.from_bytes(head[1:]) - 4)
        reply += head + body
        if head[:1] in LAST_MESSAGES or (head[:1] == b"A" and padding not in body):
            first = len(reply) % RECORD_BYTES
            for part in reply[:first], reply[first:]:
                writer.write(part)
                await writer.drain()
            reply = b""


@contextlib.contextmanager
def tls_relay(folder, port, padding=b"/padding"):
    """Gives its port. Notifications that hold `padding` wait for the next one."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*Authority(folder, "authority").issue("relay"))

    async def relay(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        tasks = []
        try:
            await from_client.readexactly(8)  # The request for TLS.
            to_client.write(b"S")
            await to_client.start_tls(context)
            tasks.append(asyncio.create_task(_requests(from_client, to_server)))
            tasks.append(asyncio.create_task(_replies(from_server, to_client, padding)))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            to_client.transport.abort()
            to_server.transport.abort()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def serve():
        nonlocal loop, stop, listener
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        listener = await asyncio.start_server(relay, "127.0.0.1", 0)
        listening.set()
        await stop.wait()
        listener.close()

    loop = stop = listener = None
    listening = threading.Event()
    thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
    thread.start()
    assert listening.wait(PATIENCE)
    try:
        yield listener.sockets[0].getsockname()[1]
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join(PATIENCE)
