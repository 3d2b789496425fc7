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


def test_the_manual_gets_readable_names_and_only_the_missed_goals(tmp_path, monkeypatch):
    page = tmp_path / "manual/benchmarks.md"
    page.parent.mkdir()
    page.write_text(f"before\n{report.BEGIN}stale\n{report.END}after\n")
    monkeypatch.setattr(report, "PAGE", page)
    for module in (report, results):
        monkeypatch.setattr(module, "FOLDER", tmp_path)
    cpu = {"cpu_us_per_chunk_256": 40, "cpu_us_per_chunk_2560": 30}
    ours = cpu | {"added_p50_ms_256": 0.5, "memory_mib_256": 70, "start_s": 0.5}
    results.save("sidecar", [{"llmscaler": ours, "nginx": cpu}])
    assert "| seconds to start | 0.5 | < 1 | yes |" in report.write()
    report.publish()
    text = page.read_text()
    assert "| CPU µs per chunk, 2560 streams | 30 | 30 |" in text
    assert "| peak MiB, 256 streams | 70 | < 64 | **no** |" in text
    assert not any(word in text for word in ("_", "yes", "stale"))
    assert "(images/costs.png)" in text
    assert (page.parent / "images/costs.png").exists()
