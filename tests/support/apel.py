"""Takes APEL messages as SSM does, and reads them as strictly as the server."""

import pytest


def send(folder, layout="dirq"):
    """Empties the queue."""
    if not folder.exists():
        return []
    if layout == "directory":
        paths = [path for path in folder.iterdir() if path.is_file()]
        texts = [path.read_text(encoding="ascii") for path in paths]
        for path in paths:
            path.unlink()
        return texts
    queue = pytest.importorskip("dirq.QueueSimple").QueueSimple(str(folder))
    texts = []
    for name in queue:
        assert queue.lock(name)
        texts.append(queue.get(name).decode("ascii"))
        queue.remove(name)
    queue.purge(maxtemp=-1)
    return texts


def parse(text):
    header, _, body = text.partition("\n")
    records = []
    for part in filter(None, map(str.strip, body.split("%%"))):
        pairs = [line.split(":", 1) for line in part.splitlines()]
        records.append({key: value.strip() for key, value in pairs})
        assert len(records[-1]) == len(pairs)
    return header, records
