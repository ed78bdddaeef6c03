"""The OpenAPI document has all that the tables have."""

from gpuce.api import calls, types
from gpuce.api.options import ALIASES, OPTIONS
from gpuce.web import app  # noqa: F401 (it registers the routes)
from gpuce.web.openapi import document

SCHEMAS = document()["components"]["schemas"]


def test_it_has_every_option_that_a_remote_job_may_give():
    described = SCHEMAS["RemoteJob"]["properties"]["options"]["properties"]
    allowed = {name for name, option in OPTIONS.items() if option.remote != "never"}
    assert {ALIASES.get(name, name) for name in described} == allowed
    assert described["gpus"] == {"type": "integer", "description": OPTIONS["gpus"].help}
    assert [choice["type"] for choice in described["env"]["anyOf"]] == ["object", "array"]
    assert "only if the site allows" in described["native"]["description"]


def test_it_has_every_field_of_a_job():
    for kind in types.JobExplanation, types.Resources, types.UsageView, types.DeviceUsageView:
        assert set(SCHEMAS[kind.__name__]["required"]) == set(kind.__annotations__)


def test_it_has_every_call_with_a_route_and_no_parameter_that_is_only_for_the_socket():
    paths = document()["paths"]
    for call in (call for call in calls.CALLS if call.route):
        assert (
            paths["/api/v1" + call.route.path][call.route.method.lower()]["description"] == call.description
        )
    assert [one["name"] for one in paths["/api/v1/devices"]["get"]["parameters"]] == ["on"]
    assert set(SCHEMAS["ControlParams"]["properties"]) == {
        "ids",
        "name",
        "states",
        "older_than",
        "user",
        "target",
        "search",
        "all",
        "options",
    }


def test_it_has_the_options_that_a_control_can_change():
    changeable = {name for name, one in OPTIONS.items() if "never" not in (one.remote, one.change)}
    for body in "ControlParams", "ControlJobParams":
        described = SCHEMAS[body]["properties"]["options"]["properties"]
        assert set(described) == changeable
        assert described["time"]["anyOf"] == [{"type": "string"}, {"type": "null"}]
        assert "not while it runs" in described["gpus"]["description"]
    assert not document()["paths"]["/api/v1/jobs/{id}/controls/{verb}"]["post"]["requestBody"]["required"]
