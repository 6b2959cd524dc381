"""Web pages, tables, records and code."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evoke_dist.documents.formats import find_outline, visible_text


def outline(text, name):
    """Also checks that the sections are in order, and are nested or disjoint."""
    sections, ends, previous = find_outline(text, name).sections, [len(text)], 0
    for section in sections:
        while len(ends) > 1 and ends[-1] <= section.start:
            ends.pop()
        assert previous <= section.start <= section.header_end <= section.end <= ends[-1]
        ends, previous = [*ends, section.end], section.start
    return sections


def wholes(text, name):
    return [(each.title, text[each.start : each.end].strip()) for each in outline(text, name) if each.whole]


def headers(text, name):
    return [text[each.start : each.header_end].strip() for each in outline(text, name) if each.header_end > each.start]


def test_a_page_gives_its_visible_text():
    page = """<html><head><meta charset="koi8-r"><title>Nimbus</title><style>p{}</style></head><body>
    <script>let a = "<p>no</p>";</script><!-- old --><p hidden>no</p><div style="display: none"><p>no</div>
    <h2>Re<b>funds</b></h2><p>Within <b>45&nbsp;days</b>,
       in M&uuml;nchen or Köln.<br># 1 is 10<sup>3</sup><p>Ask us
    <ol start=3><li><p>Write</p><ul><li>by post</ul><li>Wait</ol><pre>if a:\n    b</pre>"""
    text = visible_text(page, "page.html")
    assert text == (
        "# Nimbus\n\n## Refunds\n\nWithin 45 days, in München or Köln.\n\\# 1 is 10^3\n\nAsk us\n\n"
        "3. Write\n   - by post\n4. Wait\n\n```\nif a:\n    b\n```\n"
    )
    assert [each.title for each in outline(text, "page.html") if each.title] == ["Nimbus", "Refunds"]
    assert find_outline(text, "page.html").first_line is None
    assert visible_text(page, "page.txt") == visible_text(page, None) == page


def test_merged_cells_are_repeated_and_a_layout_table_is_not_a_table():
    inner = "<table><tr><th>Plan<th colspan=2>Price<tr><td rowspan=2>A|B<td>1<td>2<tr><td>3<td>4</table>"
    page = f"<table><tr><td>Menu<td><h1>Plans</h1>{inner}<tr><td>Foot<td></table>"
    assert visible_text(page, "a.htm") == (
        "Menu\n\n# Plans\n\n| Plan | Price | Price |\n| --- | --- | --- |\n"
        "| A\\|B | 1 | 2 |\n| A\\|B | 3 | 4 |\n\nFoot\n"
    )


@pytest.mark.parametrize("page", ["<script>draw()</script>", "<div>" * 5000 + "deep"], ids=["script", "deep"])
def test_a_page_that_gives_no_text_is_read_as_it_is(page):
    assert visible_text(page, "a.html") == page


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("title", ["", "Orders, by date\n\n", "Orders,,\n,,\n", "sep=,\n"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_table_has_a_header_and_whole_rows(delimiter, title, line_end):
    def saved(text):
        return text.replace(",", delimiter).replace("\n", line_end).replace("~", ",")

    rows = [saved(row) for row in ('1,"Nagy~ Ola\nCork",93', '2,"a ""b""",7', "3,,8")]
    text = saved(f"{title}order,customer,total\n") + line_end.join(rows) + line_end * 2
    assert headers(text, "a.csv") == [saved("order,customer,total")]
    assert wholes(text, "a.csv") == [("", row) for row in rows]


@pytest.mark.parametrize("style", [{"indent": 2}, {"separators": (",", ":")}])
def test_json_records_are_whole_and_titled_by_their_path(style):
    value = {"v": 2, "hosts": {"café": {"port": 1, "tags": ["]"]}, "db": {"port": 2}}, "jobs": [{"id": 7}, {"id": {}}]}
    found = wholes(json.dumps(value, **style), "a.json")
    assert [title for title, _ in found] == ["v", "hosts.café", "hosts.db", "jobs[0]", "jobs[1]"]
    assert json.loads(f"{{{found[1][1]}}}") == {"café": value["hosts"]["café"]}
    assert json.loads(found[3][1]) == {"id": 7}


def test_a_long_record_is_divided_under_its_first_member():
    text = json.dumps([{"id": 7, "notes": "word " * 200, "owner": "Ola"}])
    assert headers(text, "a.json") == ['{"id": 7']
    assert wholes(text, "a.json")[-1] == ("[0].owner", '"owner": "Ola"')


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_each_json_line_is_a_record_even_after_a_damaged_one(name):
    lines = ['{"a": 1}', '{"a": [2', '{"a": {"b": 3}}']
    assert [text for _, text in wholes("\n".join(lines), name)] == lines


def test_json_with_comments_or_without_its_end_keeps_its_records():
    assert wholes('{ // "x": [\n "a": {"b": 1}, /* } */ "c": [{"d": 2}, {"e', "a.json") == [
        ("a", '"a": {"b": 1}'),
        ("c[0]", '{"d": 2}'),
    ]


@pytest.mark.parametrize(
    ("name", "header", "definition", "footer"),
    [
        ("a.py", "class Shop(Base):", "# Café.\n    @cached\n    def pay(self):\n        return 1", ""),
        ("a.js", "export class Shop {", "/** Café. */\n    async pay() { return 1 }", "}"),
        ("a.ts", "class Shop<T> {", "// Café.\n    @log()\n    pay(a: T): number { return 1 }", "}"),
        ("a.tsx", "namespace Shop {", "// Café.\n    export const pay = () => <b>1</b>;", "}"),
        ("a.rs", "impl Pay for Shop {", "/// Café.\n    #[inline]\n    fn pay(&self) -> u8 { 1 }", "}"),
        ("a.java", "public class Shop {", "/** Café. */\n    @Override int pay() { return 1; }", "}"),
        ("a.cpp", "class Shop : Base {", "// Café.\n    template <class T> T& pay() { return t; }", "};"),
        ("a.cs", "class Shop {", "/// Café.\n    [Fact] int pay() { return 1; }", "}"),
        ("a.go", "", "// Café.\n// More.\nfunc (s *Shop) pay() int { return 1 }", ""),
        ("a.c", "", "/* Café. */\nstatic char *pay(int a) { return 0; }", ""),
    ],
)
def test_a_definition_is_whole_with_its_comments_inside_its_class(name, header, definition, footer):
    text = f"{header}\n    {definition}\n{footer}\n"
    assert [each for each in wholes(text, name) if each[0]] == [("pay", definition)]
    *outer, signature = headers(text, name)
    assert "pay" in signature and "Café" not in signature and outer == [header] * bool(header)
    assert [each.title for each in outline(text, name) if not each.whole] == ["Shop"] * bool(header)


def test_only_the_comments_directly_above_belong_to_a_definition():
    text = "# Licence.\n\ndef a(): pass\nx = 1  # Of x.\nclass B:\n    y = 2\ndef (broken\n"
    assert wholes(text, "a.py") == [("a", "def a(): pass"), ("B", "class B:\n    y = 2")]


@pytest.mark.parametrize("depth", [290, 600])
def test_deeply_nested_python_does_not_crash_the_process(depth):
    outline("".join(f"{' ' * level}if x:\n" for level in range(depth)) + " " * depth + 'f"{' * 300, "a.py")


PIECES = [
    *'{}[](),:;"\\\n\r\t\f\0#é😀 ',
    *("a", "1", "//", "/*", "*/", "def f():", "class A", "fn f()", "int f()", "function f()", "\n    ", "end", "@d\n"),
    *("<table>", "<tr>", "<td rowspan=2>", "</table>", "<li>", "</ul>", "<ol>", "<pre>", "<h1>", "</h1>", "<!--"),
]


@pytest.mark.parametrize("suffix", ["html", "csv", "json", "jsonl", "pdf", "py", "ts", "rs", "cpp", "go"])
@settings(deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=60).map("".join))
def test_malformed_text_has_a_valid_outline(suffix, text):
    outline(visible_text(text, f"a.{suffix}"), f"a.{suffix}")


@pytest.mark.parametrize(
    ("text", "sections"),
    [
        ("Lease\n\nRent\n\nIt is 5.\n\nTerm\n\nIt is long.\n", ["Lease", "Term"]),
        ("Lease\n\nIt binds us.\n\n# Term\n\nIt is long.\n", ["Lease", "Term"]),
        ("Rent\n\nIt is 5.\n\nTerm\n\nIt is long.\n", ["Term"]),
    ],
)
def test_a_plain_first_line_is_the_title_unless_it_heads_a_section_like_the_others(text, sections):
    assert [each.title for each in outline(text, "a.txt") if each.start <= text.index("long") < each.end] == sections


def test_a_heading_may_be_typed_with_a_no_break_space():
    assert [each.title for each in outline("#\xa0Rent\r\n\r\nIt is 5.\r\n", "a.md")] == ["Rent"]
