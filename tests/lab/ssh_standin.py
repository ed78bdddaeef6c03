"""A stand-in for `ssh` that runs the command on this machine, as the user of another home folder.

    ssh_standin.py HOSTS [ssh's own arguments]

Each host is a folder in HOSTS, which `tests/support/hosts.py` makes:

environ    NAME=VALUE lines: all that a command there is given
calls      gains a line for each use, with its arguments as a Python list
received   gains all that commands there are sent
cut        while it exists the link is down. It holds `HOW BYTES WORDS`, and counts once `received` is that long.
           HOW is `silent` or `closing`, and WORDS are ssh's last

A master listens at its `-S` path. It ends with a closing cut or by its ServerAlive settings, and so do its commands.
"""

import getopt
import os
import select
import signal
import socket
import sys
import time

OPTIONS = "46AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:p:Q:R:S:W:w:"
LOOK_SECONDS = 0.05


def fail(words):
    print(words, file=sys.stderr, flush=True)
    os._exit(255)


class Link:
    def __init__(self, folder):
        self.folder = folder
        self.received = os.open(f"{folder}/received", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        # A connection to the master that carries this command.
        self.master = None

    def trouble(self):
        """How much may be sent now, and ssh's last words if the link has closed."""
        try:
            with open(f"{self.folder}/cut") as file:
                how, limit, words = file.read().split(" ", 2)
        except FileNotFoundError:
            return sys.maxsize, None
        left = max(int(limit) - os.fstat(self.received).st_size, 0)
        return left, words if how == "closing" and not left else None

    def room(self):
        """Waits while the link is silent, and ends ssh if it has closed."""
        while True:
            left, last_words = self.trouble()
            if last_words is not None:
                tell(self.master, b"exit")
                fail(last_words)
            if self.master and select.select([self.master], [], [], 0)[0]:
                fail("mux_client_read_packet: read header failed: Broken pipe")
            if left:
                return left
            time.sleep(LOOK_SECONDS)

    def serve_as_master(self, listener, path, silent_seconds):
        clients, heard_at = [], time.monotonic()
        try:
            while listener or clients:
                left, last_words = self.trouble()
                heard_at = time.monotonic() if left else heard_at
                if last_words is not None or 0 < silent_seconds < time.monotonic() - heard_at:
                    return
                for ready in select.select([*clients, *[listener] * bool(listener)], [], [], LOOK_SECONDS)[0]:
                    if ready is listener:
                        clients.append(listener.accept()[0])
                    elif (order := ready.recv(4)) == b"exit":
                        return
                    else:
                        if order == b"stop" and listener:
                            os.unlink(path)
                            listener = listener.close()
                        clients.remove(ready)
                        ready.close()
        finally:
            if listener:
                os.unlink(path)

    def relay(self, sink, outputs, reading):
        """Copies standard input to `sink`, and each of `outputs` to its own descriptor, until those have ended."""
        os.set_blocking(sink, False)
        pending = b""
        while outputs:
            if not reading and not pending and sink is not None and sink not in outputs:
                os.close(sink)
                sink = None
            sources = [*outputs, 0] if reading and not pending else list(outputs)
            readable, writable, _ = select.select(sources, [sink] if pending else [], [], LOOK_SECONDS)
            room = self.room()
            if writable:
                try:
                    count = os.write(sink, pending[:room])
                except BrokenPipeError:
                    count, pending, reading = 0, b"", False
                os.write(self.received, pending[:count])
                pending = pending[count:]
            for source in readable:
                data = read(source)
                if source == 0:
                    pending, reading = data, bool(data)
                elif data:
                    outputs[source].write(data)
                    outputs[source].flush()
                else:
                    del outputs[source]


def reach_master(path):
    connection = socket.socket(socket.AF_UNIX)
    return connection if path and connection.connect_ex(path) == 0 else None


def tell(master, order):
    """Returns once the master has done it."""
    if master:
        try:
            master.send(order)
            master.recv(1)
        except OSError:
            pass  # It has ended already.


def become_master(link, path, settings, in_background):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    if in_background:
        if os.fork():
            return
        os.setsid()
        for number in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
    patience = int(settings.get("serveraliveinterval", 0)) * int(settings.get("serveralivecountmax", 3))
    link.serve_as_master(listener, path, patience)


def read(descriptor):
    try:
        return os.read(descriptor, 1 << 16)
    except OSError:  # That is how a terminal ends.
        return b""


def start(command, environ, streams):
    if child := os.fork():
        return child
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.setsid()
    if os.isatty(streams[0]):
        os.close(os.open(os.ttyname(streams[0]), os.O_RDWR))
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.closerange(3, 1024)
    os.chdir(environ["HOME"])
    return os.execve(environ["SHELL"], [os.path.basename(environ["SHELL"]), "-c", command], environ)


def with_pipes(link, command, environ, reading):
    (stdin, sink), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
    child = start(command, environ, [stdin, stdout, stderr])
    for theirs in stdin, stdout, stderr:
        os.close(theirs)
    link.relay(sink, {out: sys.stdout.buffer, err: sys.stderr.buffer}, reading)
    return child


def with_terminal(link, command, environ, reading):
    import termios
    import tty

    ours, theirs = os.openpty()
    before = termios.tcgetattr(0) if os.isatty(0) else None

    def resize(*_):
        termios.tcsetwinsize(ours, termios.tcgetwinsize(0))

    if before:
        resize()
        signal.signal(signal.SIGWINCH, resize)
        tty.setraw(0, termios.TCSADRAIN)
    child = start(command, environ | {"TERM": os.environ.get("TERM", "dumb")}, [theirs] * 3)
    os.close(theirs)
    link.relay(ours, {ours: sys.stdout.buffer}, reading)
    if before:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
    return child


def main(hosts, *arguments):
    pairs, (destination, *words) = getopt.getopt(arguments, OPTIONS)
    more, words = getopt.getopt(words, OPTIONS) if "--" not in arguments else ([], words)
    pairs += more
    flags = dict(pairs)
    # As in ssh, the first value of a setting counts.
    given = (value.replace("=", " ", 1).split(" ", 1) for flag, value in reversed(pairs) if flag == "-o")
    settings = {key.lower(): value for key, value in given}
    name = destination.removeprefix("ssh://").rpartition("@")[2].partition(":")[0]
    if "-G" in flags:
        usual = {"host": name, "user": "alice", "hostname": name, "port": "22", "controlmaster": "false"}
        print(*(f"{key} {value}" for key, value in (usual | settings).items()), sep="\n")
        return 0
    if not os.path.isfile(f"{hosts}/{name}/environ"):
        fail(f"ssh: Could not resolve hostname {name}: Name or service not known")

    link = Link(f"{hosts}/{name}")
    with open(f"{link.folder}/calls", "a") as file:
        file.write(f"{list(arguments)!a}\n")
    path = flags.get("-S", settings.get("controlpath", "")).replace("%%", "%")
    link.master = reach_master(path)
    if "-O" in flags:
        if not link.master:
            fail(f"Control socket connect({path}): No such file or directory")
        tell(link.master, flags["-O"][:4].encode())
        return 0
    if not link.master and settings.get("proxycommand") == "false":
        fail("Connection closed by UNKNOWN port 65535")
    link.room()
    if "-M" in flags and "-N" in flags:
        become_master(link, path, settings, "-f" in flags)
        return 0

    with open(f"{link.folder}/environ") as file:
        environ = dict(line.split("=", 1) for line in file.read().splitlines())
    wishes = [flag for flag, _ in pairs if flag in ("-t", "-T")]
    terminal = wishes[-1:] == ["-t"] and (wishes.count("-t") > 1 or os.isatty(0))
    child = (with_terminal if terminal else with_pipes)(link, " ".join(words), environ, "-n" not in flags)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return status if status >= 0 else 255


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
