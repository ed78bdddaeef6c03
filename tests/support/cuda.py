"""The driver behind the CUDA stand-in. It shows in the NVML stand-in what each live program has taken."""

import contextlib
import socket
import socketserver
import struct
import subprocess
import threading
import uuid
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "lab/cuda-standin/cuda_standin.c"
CONTEXT_MIB, WATTS, OUT_OF_MEMORY = 400, 300, 2


def build_library(folder):
    subprocess.run(["gcc", "-shared", "-fPIC", "-O1", "-o", folder / "libcuda.so.1", SOURCE], check=True)
    return folder


@contextlib.contextmanager
def serving(standin, folder):
    """Yields the variables for both stand-ins."""
    path = folder / "cuda.sock"
    with socketserver.ThreadingUnixStreamServer(str(path), _Program) as server:
        server.standin, server.lock, server.daemon_threads = standin, threading.Lock(), True
        path.chmod(0o666)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield {**standin.environ, "CUDA_STANDIN_SOCKET": str(path)}
        finally:
            server.shutdown()


class _Program(socketserver.StreamRequestHandler):
    """Each line from a program names one of these methods, and is answered with numbers."""

    def handle(self):
        self.standin, self.row = self.server.standin, None
        with contextlib.suppress(ConnectionError):  # It was killed.
            for line in self.rfile:
                method, _, argument = line.decode().rstrip("\n").partition(" ")
                with self.server.lock:
                    numbers = getattr(self, method)(argument)
                    self.publish()
                self.wfile.write(f"{' '.join(map(str, numbers))}\n".encode())
        if self.row:
            with self.server.lock:
                self.standin.rows.remove(("proc", self.row))
                self.publish()

    def init(self, mask):
        everything = self.standin.uuids
        names = everything if mask == "all" else filter(None, mask.split(","))
        self.visible = [everything[int(name)] if name.isdecimal() else name for name in names]
        return [len(self.visible), *(byte for name in self.visible for byte in uuid.UUID(name[4:]).bytes)]

    def open(self, device):
        # This is the host's pid even for a program in a PID namespace, as some real drivers give it.
        pid, _, _ = struct.unpack("3i", self.request.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        self.card = self.standin.gpus[self.standin.uuids.index(self.visible[int(device)])]
        self.row = {"on": self.card["uuid"], "pid": pid, "mem": CONTEXT_MIB, "sm": 0}
        self.standin.rows.append(("proc", self.row))
        return [0]

    def allocate(self, size):
        if (mib := int(size) >> 20) > self.card["mem_total"] - self.card["mem_used"]:
            return [OUT_OF_MEMORY]
        self.row["mem"] += mib
        return [0]

    def run(self, nanoseconds):
        self.row["sm"] = 100
        self.card["energy_mj"] += WATTS * int(nanoseconds) // 10**6
        return [0]

    def publish(self):
        for card in self.standin.gpus:
            rows = [row for _, row in self.standin.rows if row["on"] == card["uuid"]]
            card["mem_used"] = sum(row["mem"] for row in rows)
            card["util"] = max((row["sm"] for row in rows), default=0)
        self.standin.save()
