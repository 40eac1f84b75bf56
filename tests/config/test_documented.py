"""The manual names every key that the site file takes."""

import re

from coldaisle.config.site import Site
from tests.support.needs import ROOT


def test_every_key_is_on_some_page():
    pages = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    prose = re.sub(r"```.*?```", "", pages, flags=re.DOTALL)
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", prose))))
    schema = Site.model_json_schema()
    tables = [schema, *schema["$defs"].values()]
    keys = {(table["title"], key) for table in tables for key in table.get("properties", ())}
    assert ("Pods", "namespace") in keys
    assert sorted(f"{table}.{key}" for table, key in keys if key not in named) == []
