from evoke_dist.bench.corpus import Fact
from evoke_dist.bench.report import Bar, Report, write_to_page


def test_a_report_replaces_only_its_own_part_of_a_page(tmp_path):
    (path := tmp_path / "page.md").write_text("Before\n<!-- x -->\nold\n<!-- /x -->\nAfter\n")
    write_to_page(path, "x", Report("Title", [{"a": 1}], [Bar("ratio", 1.5, 2)], {"a": [1, 2, 4]}, "ms"))
    text = path.read_text()
    assert text.startswith("Before\n") and text.endswith("After\n") and "old" not in text
    assert "| 1 |" in text and "**1.5** (at least 2: NOT MET)" in text
    assert (tmp_path / "plots" / "x.png").exists()


def test_a_fact_is_found_however_its_number_is_grouped():
    fact = Fact("", "", "9123")
    assert fact.is_in("It is $9,123.") and fact.is_in("9123") and not fact.is_in("It is 9, 123.")
