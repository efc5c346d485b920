import json

from benchmarks import report


def test_the_manual_shows_the_recorded_benchmarks(repository):
    pages = [repository / f"book/manual/{name}.md" for name in ("speed", "checks")]
    page = "".join(path.read_text(encoding="utf-8") for path in pages)
    record = json.loads((repository / "results/benchmarks.json").read_bytes())
    assert all(table in page for table in report.tables(record).values())


def test_a_miss_is_called_a_miss_and_only_the_table_is_replaced():
    def race(ours, plain):
        sides = {"eyelib": ours, "plain": plain}
        timed = {
            side: {"seconds": seconds, "peak_mb": 1000, "seeds": []}
            for side, seconds in sides.items()
        }
        return timed | {"hardware": "a CPU", "precision": "float32"}

    record = {"cpu": {"teacher": race(10, 70), "target": race(20, 200)}}
    page = report.fill("before\n<!-- cpu -->old<!-- end -->\nafter", record)
    assert "| 10 s | 70 s | 7.00× | 8×: **missed** |" in page
    assert "| 20 s | 3.3 min | 10× | 10×: met |" in page
    assert (page[:6], page[-5:], "old" in page) == ("before", "after", False)
