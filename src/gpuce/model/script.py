"""What a job that is a batch script has beyond its options."""

from __future__ import annotations

from msgspec import Struct


class Script(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The first word of the job's command names it."""

    # From the `#!` line of a script that was copied. Its text may hold secrets, so that is in the context file.
    interpreter: tuple[str, ...] = ()
    # The job will not see that file, so the text travels in a variable.
    in_variable: bool = False

    # The rest is for a script with directives. These are Slurm's variables, and may hold placeholders.
    variables: dict[str, str] = {}
    # Its logs are never emptied.
    append: bool = False
    # It starts from the variables of a login, as after `--export=NONE`.
    login: bool = False
    on_slurm: bool = False
    # By sbatch's long option, the directives that Slurm gets in place of gpuce's words for the job's shape.
    shape: dict[str, str] = {}
    # The directives ask for its GPUs, and it gets all that Slurm gives it.
    all_gpus: bool = False
