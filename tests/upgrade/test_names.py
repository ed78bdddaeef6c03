"""Jobs that the last release named for their interpreter."""


def test_their_names_keys_and_logs_stay_as_they_were(gpuce, released):
    current, gpuce.program = gpuce.program, released
    gpuce.write("train.sh", "echo trained")
    words = "--stdout", "{name}.{n}.out", "--param", "n=1,2", "--", "sh", "train.sh"
    gpuce("drain", "local")
    old = gpuce.sweep("--key", "k", *words)
    gpuce("daemon", "stop")
    gpuce.program = current
    assert gpuce.sweep("--key", "k", *words) == old
    new = gpuce.sweep(*words)
    gpuce("undrain", "local")
    assert [gpuce.finish(job)["name"] for job in old + new] == ["sh", "sh", "train.sh", "train.sh"]
    logs = {path.name: path.read_text() for path in gpuce.folder.glob("*.out")}
    assert logs == dict.fromkeys(["sh.1.out", "sh.2.out", "train.sh.1.out", "train.sh.2.out"], "trained\n")
