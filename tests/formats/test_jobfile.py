import pytest

from gpuce.formats.jobfile import parse_job_file
from gpuce.model.errors import Refused


def test_options_have_one_spelling_and_one_shape():
    text = (
        'command = ["sleep", 5]\non = "local"\ngpu-mem = "8G"\nafter = 3\nenv = {A = 1}\nparam = {n = "1..2"}'
    )
    assert parse_job_file(text, "job.toml") == {
        "command": ["sleep", "5"],
        "options": {"target": "local", "gpu_mem": "8G", "after": [3], "env": ["A=1"]},
        "params": {"n": "1..2"},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('command = "python train.py"', "list of words"),
        ("retrys = 1", "did you mean retries"),
        ("mem = 8", "a number and a unit"),
        ("mem = 8G", 'text needs quotes: mem = "8G"'),
        ("name = \u201cx\u201d", "typographic quotes"),
        ("gpus =\u00a01", "no-break space"),
        ("```toml\ngpus = 1\n```\n", "Markdown's fence"),
        ("gpus = true", "not a whole number"),
        ('gpu_mem = "1G"\ngpu-mem = "2G"', "given twice"),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="deep"),
    ],
)
def test_a_mistake_is_named_with_its_file(text, message):
    with pytest.raises(Refused, match=f"job.toml.*{message}"):
        parse_job_file(text, "job.toml")
