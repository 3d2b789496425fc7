"""Today's CRD neither refuses nor prunes what a release has stored."""

import json

from tests.compatibility.releases import for_each, losses


@for_each("resources")
def test_a_resource_and_its_status_are_kept_whole(api, stored):
    name = stored["metadata"]["name"]
    api.run("create", "-f", "-", stdin=json.dumps({**stored, "metadata": {"name": name}}))
    patch = json.dumps({"status": stored["status"]})
    api.run("patch", "llm", name, "--subresource=status", "--type=merge", "--patch", patch)
    kept = api.get("llm", name)
    assert losses([stored["spec"], stored["status"]], [kept["spec"], kept["status"]]) == []
    api.run("delete", "llm", name)
