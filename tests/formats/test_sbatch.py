"""Reading `#SBATCH` lines, and what they come to."""

import pytest

from gpuce.formats.sbatch import values
from gpuce.formats.sbatch.directives import from_variables, read_directives, unread_warnings
from gpuce.formats.sbatch.job import Circumstances, ScriptJob
from gpuce.model.errors import Refused

M = 1 << 20
LOCAL = Circumstances("job", {}, {}, "local", False, "gpu", "/work", "ann", "box")
SLURM = LOCAL._replace(target="slurm", on_slurm=True, node=None)


def directives(lines):
    return read_directives(f"#!/bin/sh\n#SBATCH {lines}\n", "job")


def job(lines, around=LOCAL, **changes):
    return ScriptJob(directives(lines), around._replace(**changes))


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("-N2 -n 4 --time 5 --mem=1G", ["--nodes=2", "--ntasks=4", "--time=5", "--mem=1G"]),
        ("-HOJname", ["--hold", "--overcommit", "--job-name=name"]),
        ("--out a --part=b --tasks-per 2", ["--output=a", "--partition=b", "--ntasks-per-node=2"]),
        ("""-J "a b"'#c'\\ d\\"e # -t 5""", ['--job-name=a b#c d"e']),
        ("-t 5#minutes -c 2", ["--time=5"]),
        ("-t 5 # it's short", ["--time=5"]),
        ("-p\n#SBATCH gpu", ["--partition=gpu"]),
        (
            "--exclusive --nice=3 --plugin value --other",
            ["--exclusive", "--nice=3", "--plugin=value", "--other"],
        ),
        (
            "-t 5\n\n  # comment\n##SBATCH -c 2\n # SBATCH -c 3\n #SBATCH -c 4\n#SBATCH\t-n1",
            ["--time=5", "--ntasks=1"],
        ),
        ("-t 5\nset -e\n#SBATCH -c 2", ["--time=5"]),
        ("-J '$(touch x)`y`'", ["--job-name=$(touch x)`y`"]),
    ],
)
def test_lines_are_split_as_sbatch_splits_them(lines, words):
    assert [one.word for one in directives(lines)] == words


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("-J 'open", "line 2: a quote is not closed"),
        ("-A <project id>", "'id>' is not an option"),
        ("--exclusive user", "'user' is not an option"),
        ("--cpus=4", "--cpus could be --cpus-per-gpu, --cpus-per-task"),
        ("-Z", "no option -Z"),
        ("-c 1\n#SBATCH --time", "line 3: --time needs a value"),
        ("-n1\n#SBATCH hetjob\n#SBATCH -n2", "heterogeneous"),
        ("--time=2h", "--time=2h: write a time as MINUTES"),
        ("--mem=1.5G", "whole number of megabytes"),
        ("--mem=1G --mem-per-cpu=1G", "exclude each other"),
        ("-c $CPUS", "variables are not expanded"),
        ("--array=5-1", "write an array as"),
        ("--array=0-999999999", "at most 1,000,000 jobs"),
        ("--gres=gpu:a:b:c", "NAME:TYPE:COUNT"),
        ("--signal=B:KILL@5", "can be caught"),
        ("--signal=B:99@5", "can be caught"),
        ("--nodes='1: --exclusive'", "whole number"),
        ("-c1 --cpus-per-gpu='1 --qos=high'", "whole number"),
        ("-n1 --ntasks-per-gpu='1 --qos=high'", "whole number"),
        ("\u2013-nodes=1", "EN DASH"),
        ("-\u2212nodes=1", "MINUS SIGN"),
        ("--nodes\u00a02", "NO-BREAK SPACE"),
        ("--gres=gpu:2\u00a0", "NO-BREAK SPACE"),
        ("-J \u201cmy job\u201d", "RIGHT DOUBLE QUOTATION MARK"),
        ("--wrap=ls", "--wrap"),
        ("-W", "submit --wait"),
        pytest.param("--comment=" + "x" * 70_000, "limit of 64 KiB", id="long"),
    ],
)
@pytest.mark.parametrize("around", [LOCAL, SLURM])
def test_a_wrong_directive_is_refused_with_its_cause(lines, message, around):
    with pytest.raises(Refused, match=message):
        job(lines, around)


def test_times_and_sizes_are_in_slurms_units():
    times = {"90": 5400, "1:30": 90, "1:30:00": 5400, "2-3": 183600, "2-3:04": 183840, "0-0:0:5": 5}
    times |= {"0": None, "unlimited": None}
    assert {text: values.seconds(text) for text in times} == times
    assert [values.megabytes(text) for text in ("500", "1500K", "2gb", "1T")] == [500, 2, 2048, 1 << 20]


def test_an_array_has_each_index_once_and_in_order():
    assert values.array("9,0-6:3,3%2") == ([0, 3, 6, 9], 2)
    assert (values.array("0-6:3").step, values.array("1,2,9").step) == (3, 1)


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        ("-c 4 --mem-per-cpu=100", {"cpus": 4, "mem": 400 * M}),
        (
            "--gres=gpu:a100:2 --cpus-per-gpu=3 --mem-per-gpu=1G",
            {"gpu_model": "a100", "cpus": 6, "mem": 2048 * M},
        ),
        ("--gres=gpu:2080", {"gpus": 2080}),
        ("--gres=gpu:v100", {"gpus": 1, "gpu_model": "v100"}),
        ("-N2 --gpus=4", {"nodes": 2, "gpus": 2}),
        ("-N2 --gres=gpu:4", {"nodes": 2, "gpus": 4}),
        (
            "-n8 --ntasks-per-node=4 -c2 --gpus-per-task=1",
            {"nodes": 2, "tasks_per_node": 4, "cpus": 8, "gpus": 4},
        ),
        ("-t 5 --gres=gpu:2 -t 7 --gres=gpu:1", {"time": 420, "gpus": 1}),
        ("-t0", {"time": None}),
        ("-N2 -n8 --ntasks-per-gpu=2", {"gpus": 2, "tasks_per_node": 4}),
        ("--signal=10@90 -t5", {"signal": ("SIGUSR1", 90)}),
        ("--export=ALL,A=1,B", {"env": (("A", "1"), ("B", None))}),
        ("-o %x.%u.%N.%j.%%j.%4j.%a", {"stdout": "job.ann.box.{id}.%j.{id:04}.4294967294"}),
        ("-o a\\\\%j", {"stdout": "a%j", "stderr": "a%j"}),
        ("-e err -o none", {"stdout": "/dev/null", "stderr": "err"}),
    ],
)
def test_directives_become_options_for_each_node(lines, options):
    assert job(lines).options.items() >= options.items()


def test_a_warning_without_a_time_limit_is_left_to_slurm_or_is_not_used():
    assert job("--signal=B:10@90", SLURM).options["native"] == ("--signal=B:10@90",)
    assert job("--signal=B:10@90", SLURM, typed={"time": 600}).options["signal"] == ("SIGUSR1", 90)
    here = job("-G1 --signal=B:USR1@90")
    assert "signal" not in here.options and "has no --time" in here.warnings[0]


def test_gpus_that_slurm_will_give_are_not_hidden():
    implied = job("-n8 --ntasks-per-gpu=1", SLURM)
    assert (implied.options["gpus"], implied.all_gpus, implied.warnings) == (8, True, [])
    assert "ntasks-per-gpu" not in job("-n8 --ntasks-per-gpu=1", SLURM, typed={"gpus": 2}).shape
    for native in ["--gres=tmp:1,gpu:4"], ["--gres", "gpu:4"], ["-G2"], ["--gpus-per-node=1"]:
        assert job("-t5", SLURM, typed={"native": tuple(native)}).options["gpus"] == 1
    for native in ["--partition", "gpu"], ["--gres=gpumem:5"]:
        assert job("-t5", SLURM, typed={"native": tuple(native)}).options["gpus"] == 0


def test_lines_for_a_burst_buffer_are_warned_of():
    (warning,) = unread_warnings("#!/bin/sh\n#DW jobdw capacity=1GB\n#BB was here\n", "job")
    assert "#DW" in warning


def test_amounts_follow_a_typed_count():
    typed = job("--gres=gpu:1 --cpus-per-gpu=3 --mem-per-cpu=10", typed={"gpus": 2})
    assert (typed.options["cpus"], typed.options["mem"]) == (6, 60 * M)


@pytest.mark.parametrize(
    "word", ["--exclusive", "--begin=noon", "--constraint=a100", "--plugin=1", "--gres=scratch:5"]
)
def test_what_could_change_the_result_is_refused_off_slurm_and_passed_on_to_it(word):
    with pytest.raises(Refused, match=f"job, line 2: {word}"):
        job(word)
    options = job(word, SLURM).options
    assert options.get("native") == (word,) or f"--constraint={options['constraint']}" == word


@pytest.mark.parametrize(
    ("lines", "native"),
    [
        ("-N2 -n8 --mem=1G --gres=gpu:2", None),
        ("-n8 --mem-per-cpu=1G", None),
        ("-n8 --mem=1G", ("--ntasks=8",)),
        ("-n8 --gres=gpu:4", ("--ntasks=8",)),
        ("-N1-4", ("--nodes=1-4",)),
        ("--mem=0", ("--mem=0",)),
    ],
)
def test_a_shape_that_may_grow_on_slurm_counts_as_native(lines, native):
    assert job(lines, SLURM).options.get("native") == native


def test_what_gpuces_own_job_names_and_indices_would_break_is_refused():
    for kind in "singleton", "aftercorr:5":
        with pytest.raises(Refused, match="use --after"):
            job(f"-d {kind}", SLURM)


def test_a_variable_overrides_another_way_of_asking_for_memory():
    said = directives("--mem=1G") + from_variables({"SBATCH_MEM_PER_CPU": "5"})
    assert ScriptJob(said, SLURM).shape == {"mem-per-cpu": "5"}


def test_of_three_ways_to_name_a_cluster_the_one_that_sbatch_obeys_wins():
    said = directives("-M a") + from_variables({"SLURM_CLUSTERS": "c", "SBATCH_CLUSTERS": "b"})
    assert ScriptJob(said, SLURM).options["native"] == ("--clusters=c",)


def test_a_script_without_gpus_gets_a_whole_nodes_where_they_are_not_counted():
    whole = job("-t 5", SLURM, gres="")
    assert whole.all_gpus and whole.shape == {} and "those of its node" in whole.warnings[0]


def test_a_default_model_is_only_for_a_script_that_names_none():
    defaults = {"gpu_model": "h100"}
    assert job("--gres=gpu:2", SLURM, defaults=defaults).shape == {}
    named = job("--gres=gpu:k20m:2", SLURM, defaults=defaults)
    assert (named.shape, named.options["gpu_model"]) == ({"gres": "gpu:k20m:2"}, None)


def test_lines_that_are_not_read_are_warned_of():
    (pbs, sge, late) = unread_warnings(
        "#!/bin/sh\n#PBS -l a\n#PBS -q b\n#$ -cwd\nset -e\n#SBATCH -t 5\n", "job"
    )
    assert "#PBS" in pbs and "#$" in sge and "line 6" in late
    assert unread_warnings("#!/bin/sh\n#SBATCH -t 5\nsbatch <<E\n#SBATCH -t 5\n#PBS -q b\nE\n", "job") == []
