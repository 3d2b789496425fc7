"""A pod whose annotations were edited by hand."""

import pytest

from llmscaler.api import names
from llmscaler.api.progress import Progress
from llmscaler.state import parse


@pytest.mark.parametrize(
    "annotations",
    [
        {names.EXPLANATION_ANNOTATION: "deadline: 2026-11-31T10:00:00Z"},
        {names.EXPLANATION_ANNOTATION: "[" * 2000},
        {names.PROGRESS_ANNOTATION: '{"leavingSince": "2026-12-25T10:00:00"}'},
        {names.PROGRESS_ANNOTATION: "{"},
    ],
    ids=["no such day", "deep", "no time zone", "not JSON"],
)
def test_an_annotation_that_cannot_be_used_counts_as_absent(annotations):
    metadata = {"name": "a", "uid": "a", "labels": {}, "creationTimestamp": "2026-01-01T00:00:00Z"}
    body = {"metadata": {**metadata, "annotations": annotations}, "spec": {}}
    pod = parse.pod(body, None, "", None, None)
    assert (pod.explanation, pod.progress) == (None, Progress())
