import re
from pathlib import Path

from gpuce.api.options import OPTIONS, flag

ROOT = Path(__file__).parents[1]


def test_every_link_leads_somewhere():
    broken = []
    for page in ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *(ROOT / "examples").rglob("*.md"):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_every_job_option_is_in_the_reference():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in OPTIONS if f"`{flag(name)}" not in reference] == []
