"""What --dry-run shows of PBS and LSF on a host that has neither."""

TWO_EXCLUSIVE_GPUS = {
    "torque": "#PBS -l nodes=1:gpus=2:exclusive_process",
    "pbs": "#PBS -l nodes=1:gpus=2:exclusive_process",
    "maui": "#PBS -W x=GRES:gpu@2",
    "openpbs": "#PBS -l select=1:ncpus=1:ngpus=2",
    "lsf": '#BSUB -gpu "num=2:mode=exclusive_process:mps=no:j_exclusive=yes"',
    "lsf-legacy": '#BSUB -R "rusage[ngpus_excl_p=2] span[hosts=1]"',
}


def test_a_dry_run_needs_nothing_installed(make_driver, folder):
    gpuce, bare = make_driver(), {"PATH": str(folder)}
    for target, directive in TWO_EXCLUSIVE_GPUS.items():
        words = "submit", "--on", target, "--gpus", 2, "--gpu-mode", "exclusive_process"
        assert directive in gpuce(*words, "--dry-run", "--", "true", env=bare).stdout.splitlines()
        assert "not on your PATH" in gpuce.refusal(*words, "--", "true", env=bare)
