"""slow_link.py PORT HOST SECONDS: relays this port of the loopback to HOST's sshd, with that round trip."""

import asyncio
import sys
import time


async def carry(reader, writer, seconds):
    on_the_way = asyncio.Queue()

    async def deliver():
        while True:
            due, data = await on_the_way.get()
            await asyncio.sleep(due - time.monotonic())
            if not data:
                return writer.close()
            writer.write(data)

    delivery = asyncio.create_task(deliver())
    try:
        while data := await reader.read(1 << 20):
            on_the_way.put_nowait((time.monotonic() + seconds, data))
    finally:
        on_the_way.put_nowait((0, b""))
        await delivery


async def main(port, host, round_trip):
    async def relay(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection(host, 22)
        half = float(round_trip) / 2
        ways = carry(near_reader, far_writer, half), carry(far_reader, near_writer, half)
        await asyncio.gather(*ways, return_exceptions=True)

    server = await asyncio.start_server(relay, "127.0.0.1", int(port))
    print("listening", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
