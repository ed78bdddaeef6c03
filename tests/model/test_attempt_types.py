"""The types of what passes between a daemon and a shepherd: they match what is sent, and mypy holds code to them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpuce.model import attempt
from gpuce.model.device import Device, DeviceJson, Grant, GrantJson
from gpuce.model.job import JobSpec
from gpuce.model.sandbox import Sandbox
from gpuce.settings import sections
from gpuce.targets.batch.scheduler import Assignment

MISSPELT = """\
from gpuce.model.attempt import FromShepherd, Order, ToShepherd

def use(order: Order, heard: FromShepherd) -> ToShepherd:
    print(order["spec"].get("time"), "image" in order["spec"], "ended" in heard, heard.get("confirm"))
    order["spec"].get("tiem")
    print("imgae" in order["spec"])
    print("endde" in heard)
    print(order["devices"][0]["uiud"])
    order["settings"]["meter"].get("intreval", 1)
    return {"do": "cancle"}
"""


@pytest.mark.parametrize(
    ("sent", "original"),
    [
        (DeviceJson, Device),
        (GrantJson, Grant),
        (attempt.SandboxJson, Sandbox),
        (attempt.AssignmentJson, Assignment),
        (attempt.IdleSection, sections.IdleSettings),
        (attempt.DevicesSection, sections.DeviceSettings),
        (attempt.ContainersSection, sections.ContainerSettings),
        (attempt.TransferSection, sections.TransferSettings),
        (attempt.MeterSection, sections.MeterSettings),
    ],
)
def test_a_document_has_the_fields_of_what_it_is_made_from(sent, original):
    assert set(sent.__annotations__) == set(original.__annotations__)


def test_a_shepherd_reads_only_options_that_a_job_has():
    assert set(attempt.SpecJson.__annotations__) <= set(JobSpec.__struct_fields__)


@pytest.mark.slow
def test_a_misspelt_key_fails_mypy(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "misspelt.py").write_text(MISSPELT)
    command = [sys.executable, "-m", "mypy", f"--cache-dir={tmp_path}/cache", tmp_path / "misspelt.py"]
    said = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    assert {int(line) for line in re.findall(r"misspelt.py:(\d+): error", said)} == set(range(5, 11)), said
