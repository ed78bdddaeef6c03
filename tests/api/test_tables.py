"""The tables of options and calls, against everything that must agree with them."""

import dataclasses
import subprocess
import sys
from typing import get_args

import pytest

import gpuce
from gpuce.api import calls, types
from gpuce.api.options import ALIASES, OPTIONS, JobOptions, OptionName
from gpuce.api.parameters import REQUIRED, parameters_of
from gpuce.api.requests import SandboxRequest
from gpuce.connections.local import SocketConnection
from gpuce.connections.validation import checked_params
from gpuce.model.errors import Forbidden, NotFound, Refused
from gpuce.model.job import RESOURCES, JobSpec
from gpuce.model.sandbox import Sandbox
from gpuce.model.states import VERBS, State
from gpuce.model.tokens import SCOPES
from gpuce.targets.target import DeviceStatus


def keys(kind):
    return set(kind.__annotations__)


def test_every_option_has_a_name_a_python_type_and_a_field():
    assert set(OPTIONS) == set(get_args(OptionName))
    assert set(OPTIONS) == {ALIASES.get(name, name) for name in keys(JobOptions)}
    # These become a job's variables, dependencies, key, sandbox and script.
    elsewhere = {
        "env",
        "env_file",
        "after",
        "after_any",
        "after_each",
        "key",
        "input",
        "output",
        "no_directives",
    }
    assert set(OPTIONS) - elsewhere == set(JobSpec.__struct_fields__) - {
        "command",
        "foreground",
        "sandbox",
        "script",
    }


def test_the_options_that_bear_on_placement_are_a_jobs_resources():
    placement = {name for name, option in OPTIONS.items() if option.placement}
    assert placement == set(RESOURCES) == keys(types.Resources)


def test_the_api_spells_things_as_the_model_does():
    assert set(get_args(types.StateName)) == set(State)
    assert set(get_args(calls.Verb)) == set(VERBS)
    assert set(get_args(calls.Scope)) == {*SCOPES, "any"}
    assert keys(SandboxRequest) == set(Sandbox.__struct_fields__)
    assert keys(types.DeviceView) == set(DeviceStatus.__struct_fields__)


def test_pythons_job_has_every_field_of_the_json():
    assert {field.name for field in dataclasses.fields(gpuce.Job)} == keys(types.JobExplanation)
    assert {field.name for field in dataclasses.fields(gpuce.Usage)} == keys(types.UsageView)


def test_a_call_with_a_route_is_open_to_tokens_and_has_defaults_for_what_rest_cannot_give():
    assert len({call.name for call in calls.CALLS}) == len(calls.CALLS)
    for call in (call for call in calls.CALLS if call.route):
        assert call.scope({"verb": "hold"}) is not None, call.name
        for name, (_, declared) in parameters_of(call.params).items():
            assert declared.rest or declared.default is not REQUIRED, name


def test_parameters_get_their_defaults_and_keep_bytes_that_are_not_utf8():
    checked = checked_params(calls.ListParams, {"name": "caf\udce9"})
    assert checked == {
        **calls.job_filter(name="caf\udce9"),
        "user": None,
        "after": 0,
        "limit": 200,
        "strict": True,
    }


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"nmae": "x"}, "nmae"),
        ({"caf\udce9": 1}, "surrogates"),
        ({"ids": [1]}, r"ids\[0\]"),
        ({"limit": 0}, "limit"),
        ([], "object"),
    ],
)
def test_wrong_parameters_are_refused(given, complaint):
    with pytest.raises(Refused, match=complaint):
        checked_params(calls.ListParams, given)


def test_the_daemon_has_a_handler_for_every_call_and_checks_its_parameters(gpuce):
    with SocketConnection(gpuce.environ) as connection:
        for call in calls.CALLS:
            with pytest.raises(Refused, match=f"not a valid {call.name} call.*misspelt"):
                connection.call(call, {"misspelt": 1})
        with pytest.raises(Refused, match="has no call 'wyh'"):
            connection.call(calls.Call("wyh", ""), {})


def test_a_call_with_no_scope_is_closed_to_tokens(gpuce):
    with SocketConnection(gpuce.environ) as connection:
        connection.bearer = gpuce("token", "create").stdout.strip()
        assert connection.call(calls.STATUS, {})["pid"] == gpuce.daemon_pid()
        for call, params in (calls.STOP, {}), (calls.TOKENS, {}), (calls.DRAIN, {"what": "0", "reason": ""}):
            with pytest.raises(Forbidden, match="cannot be done with a token"):
                connection.call(call, params)


def test_a_listing_may_pass_over_an_id_that_has_no_job(gpuce):
    wanted = calls.job_filter([str(gpuce.submit("--", "true")), "99"])
    with SocketConnection(gpuce.environ) as connection:
        assert [job["id"] for job in connection.every_job(wanted, strict=False)] == [1]
        with pytest.raises(NotFound):
            list(connection.every_job(wanted))


def test_the_api_loads_only_the_standard_library():
    program = (
        "import sys; before = set(sys.modules); import gpuce.api.calls\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "gpuce\n"
