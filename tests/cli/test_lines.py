"""`--commands` lines as people write them."""

import shutil

import pytest


def run_lines(gpuce, *lines, options=(), **how):
    return gpuce.sweep(*options, "--commands", "-", input="\n".join(lines), **how)


def test_lines_are_run_by_bash_with_its_exported_functions(gpuce):
    gpuce.write("setup", "WORD=sourced\n")
    gpuce.write(".bashrc", "echo from bashrc\n")
    over_ssh = {"HOME": str(gpuce.folder), "SSH_CLIENT": "127.0.0.1 1 22", "SHLVL": "0"}
    jobs = run_lines(
        gpuce,
        "sh -c 'sleep 0.2; echo late >&2' &> log; cat log",
        "source setup && echo $WORD",
        "module load",
        "echo one \\",
        "  two",
        env={"BASH_FUNC_module%%": '() { echo "module $1"; }', **over_ssh},
    )
    assert [gpuce.output(job) for job in jobs] == ["late\n", "sourced\n", "module load\n", "one two\n"]


@pytest.mark.slow
def test_sh_runs_them_where_there_is_no_bash(gpuce):
    (gpuce.folder / "bin").mkdir()
    (gpuce.folder / "bin/sh").symlink_to(shutil.which("sh"))
    (job,) = run_lines(gpuce, "echo $0 &", options=["--env", f"PATH={gpuce.folder}/bin"])
    assert gpuce.output(job) == "sh\n"


@pytest.mark.slow
def test_a_line_that_ends_in_an_ampersand_waits_and_has_that_status(gpuce):
    failing, both, helped = run_lines(
        gpuce,
        "nohup sh -c 'sleep 0.2; exit 3' > log 2>&1 &  # train",
        "(sleep 0.5; echo slow) & true &",
        "sleep 1000 & sleep 2",
    )
    assert (gpuce.finish(failing)["state"], gpuce.show(failing)["exit_code"]) == ("failed", 3)
    assert gpuce.output(both) == "slow\n"
    assert gpuce.finish(helped)["state"] == "succeeded"


@pytest.mark.slow
@pytest.mark.parametrize(
    "start", ["CUDA_VISIBLE_DEVICES=0", "A=1 CUDA_VISIBLE_DEVICES='0,1'", "export ROCR_VISIBLE_DEVICES=1;"]
)
def test_a_line_that_starts_by_choosing_its_card_is_refused(gpuce, start):
    refusal = gpuce.refusal("submit", "--commands", "-", input=f"true\n{start} true")
    assert "gpuce sets itself; leave it out" in refusal


@pytest.mark.slow
def test_other_mentions_of_the_mask_are_taken(gpuce):
    def said(*words, line=""):
        return gpuce("submit", "--dry-run", *words, input=line).stderr

    for line in "echo CUDA_VISIBLE_DEVICES=0", "CUDA_VISIBLE_DEVICES= true", "CUDA_VISIBLE_DEVICES=-1 true":
        assert said("--commands", "-", line=line) == ""
    assert said("--commands", "-", line="CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES%%,*} true") == ""
    assert "another job's cards" in said("--commands", "-", line="cd . && CUDA_VISIBLE_DEVICES=0 true")
    assert "another job's cards" in said("--", "env", "CUDA_VISIBLE_DEVICES=0", "true")
    assert "another job's cards" in said("--", "sh", "-c", "CUDA_VISIBLE_DEVICES=0 true")


@pytest.mark.slow
def test_a_huge_file_of_short_lines_is_refused_in_little_memory(gpuce):
    gpuce.write("list", b"ab\n" * (20 << 20))
    capped = "prlimit", f"--as={1 << 30}", *gpuce.program
    assert "at most 1,000,000 jobs" in gpuce.execute(*capped, "submit", "--commands", "list", status=2).stderr


@pytest.mark.slow
def test_more_variables_than_linux_passes_on_are_refused(gpuce):
    def submit(count, status):
        gpuce.write("vars", "".join(f"V{n}={'x' * 100_000}\n" for n in range(count)))
        words = "submit", "--wait", "--env-file", "vars", "--", "true"
        return gpuce.execute("prlimit", f"--stack={8 << 20}:", *gpuce.program, *words, status=status).stderr

    submit(20, 0)
    assert "Linux allows 2M; put the data in a file" in submit(21, 2)
    gpuce.write("vars", "WIDE=" + "é" * 70_000)
    assert "128 KiB" in gpuce.refusal("submit", "--env-file", "vars", "--", "true")
