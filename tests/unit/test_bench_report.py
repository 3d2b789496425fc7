"""The benchmarks' report says what was measured, and owns up to a missed goal."""

from e2e.bench import report, results, trace


def repeat(lost, gpu_seconds):
    ours = {"requests lost": lost, "GPU-seconds": gpu_seconds, trace.LATE: 30}
    return {"llmscaler": ours, trace.HPA: {"GPU-seconds": 200, trace.LATE: 20}}


def test_a_row_is_replaced_alone_and_one_bad_repeat_misses_a_goal(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    results.save("trace", [repeat(9, 999)])
    results.save("outside", [{"llmscaler": {"errors": 0}}])
    results.save("trace", [repeat(0, 150), repeat(1, 250), repeat(0, 160)])
    lines = report.tables(results.load()).splitlines()
    assert "| GPU-seconds | 160 (150 to 250) | 200 |" in lines
    assert "| GPU-seconds | 160 | < 200 (the HPA's) | yes |" in lines
    assert f"| {trace.LATE} | 30 | < 20 (the HPA's) | **no** |" in lines
    assert "| requests lost | 1 | ≤ 0 | **no** |" in lines
    assert "| errors | 0 | ≤ 0 | yes |" in lines
