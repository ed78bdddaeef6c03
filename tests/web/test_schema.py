"""Requests that schemathesis makes up from the OpenAPI document, valid and not."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuce.api.options import OPTIONS
from tests.support.fuzz import damaged, examples
from tests.support.service import serving

schemathesis = pytest.importorskip("schemathesis")
requests = pytest.importorskip("requests")

# Made-up requests seldom get past the first checks, so these nearly valid ones follow them.
WORDS = st.sampled_from(["1", "2h", "8G", "a=b", "{id}", "\udc80", "\0"]) | st.text(max_size=5)
VALUES = WORDS | st.integers() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False)
REAL_OPTIONS = st.dictionaries(
    # Without the two that would have the machine probed.
    st.sampled_from(sorted(OPTIONS.keys() - {"image", "isolate"})),
    VALUES | st.lists(VALUES, max_size=2) | st.dictionaries(WORDS, VALUES, max_size=1),
    max_size=2,
)
PATHS = WORDS | st.sampled_from(["x", "..", "/x", "{n}", "x://[", "x:/", "*" * 300])
JOBS = st.fixed_dictionaries({"command": st.just(["true"]), "options": REAL_OPTIONS}) | st.fixed_dictionaries(
    {"command": st.just(["true", "{n}"])},
    optional={
        "params": st.fixed_dictionaries({"n": VALUES | st.lists(VALUES, max_size=2)}),
        "vo": WORDS,
        "sandbox": st.one_of(
            st.dictionaries(st.sampled_from(["inputs", "outputs"]), st.tuples(st.tuples(PATHS, PATHS))),
            st.dictionaries(st.sampled_from(["prologue", "evaluated", "programs"]), st.tuples(PATHS)),
            st.dictionaries(st.sampled_from(["stdin", "proxy"]), PATHS),
        ),
    },
)
JDL = 'Executable = "/bin/true"; Arguments = "a"; GPUNumber = 1; StdOutput = "o"; OutputSandbox = {"o"};'
DATES = st.sampled_from(
    ["0000-01", "0001-01-01", "9999-12", "9999-12-31", "2027-13", "99999999d", "1d", "UTC"]
)
PERIODS = st.dictionaries(st.sampled_from(["since", "until", "month", "timezone"]), DATES, max_size=2)


@pytest.mark.slow
def test_no_request_breaks_the_service_or_the_daemon(gpuce):
    # Nothing can start, on this target or another, and no transfer is allowed.
    gpuce.configure('[site]\nname = "TEST"\n[serve]\nallow_targets = ["local"]')
    gpuce("drain", "local")
    gpuce.sweep("--param", "n=1..3", "--", "true", "{n}")
    headers = {"Authorization": f"Bearer {gpuce('token', 'create').stdout.strip()}"}
    answered = set()

    def ask(case):
        # These two would rightly wait for jobs that never run.
        for name in "follow", "timeout":
            if isinstance(case.query, dict):
                case.query.pop(name, None)
        response = case.call(base_url=url, session=session, headers=headers, timeout=120)
        assert response.status_code < 500 and response.status_code != 401, response.text
        case.validate_response(response, checks=[schemathesis.checks.response_schema_conformance])
        answered.add((case.operation.label, response.status_code))

    def explore(cases, count):
        limits = settings(examples(count), suppress_health_check=list(HealthCheck))
        limits(given(case=cases)(lambda case: ask(case)))()

    with serving(gpuce) as url, requests.Session() as session:
        session.trust_env = False
        document = session.get(f"{url}/api/v1/openapi.json", headers=headers).json()
        del document["security"]  # Otherwise it makes up tokens too.
        for name in "image", "isolate":
            del document["components"]["schemas"]["RemoteJob"]["properties"]["options"]["properties"][name]
        schema = schemathesis.openapi.from_dict(document)
        for operation in (result.ok() for result in schema.get_all_operations()):
            explore(operation.as_strategy(), 12)
            if len(operation.path_parameters) or len(operation.query):
                explore(operation.as_strategy(generation_mode=schemathesis.GenerationMode.NEGATIVE), 6)
        submit = schema["/api/v1/jobs"]["POST"]
        explore(JOBS.map(lambda job: submit.Case(body=job, media_type="application/json")), 200)
        texts = damaged(JDL).map(lambda text: text.encode(errors="surrogateescape"))
        explore(texts.map(lambda text: submit.Case(body=text, media_type="text/plain")), 40)
        explore(PERIODS.map(lambda period: schema["/api/v1/usage"]["GET"].Case(query=period)), 40)

    assert {
        ("POST /api/v1/jobs", 201),
        ("POST /api/v1/jobs", 400),
        ("GET /api/v1/jobs/{id}", 200),
    } <= answered
    assert not any(job["attempts"] for job in gpuce.json("ls", "--all"))
    for log in gpuce.folder / "serve.log", *gpuce.home.rglob("*.log"):
        assert "Traceback" not in log.read_text()
