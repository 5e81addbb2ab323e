import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retold import Sample, Unreadable, load_samples

EXPECTED = [
    Sample("007", "Where; is, it?\nNow", "1.50", tags=["a", "b"], metadata={"Team": "x"}),
    Sample("8", "Café?", metadata={"Team": ""}),
]
CLEAN = 'id,input,expected,tags,Team\n007,"Where; is, it?\nNow",1.50,"a, b",x\n8,Café?,,,\n'


def load(tmp_path, text, name="cases.csv", **columns):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return load_samples(tmp_path / name, **columns)


def separated(by):
    text = io.StringIO()
    csv.writer(text, delimiter=by).writerows(csv.reader(io.StringIO(CLEAN)))
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\n" + separated(";"),
        separated("\t"),
        "Support cases,,,,\n,,,,\n" + CLEAN + ",,,,\n\n",
        CLEAN.replace("id,input,expected", " ID , Question,ANSWER").replace(",,,\n", "\n"),
    ],
)
def test_a_sheet_reads_the_same_however_it_was_saved(tmp_path, text):
    assert load(tmp_path, text) == EXPECTED


def test_columns_are_mapped_and_rows_numbered(tmp_path):
    found = load(tmp_path, "User Message,input\nhi,x\n", input="user_message", expected="input")
    assert found == [Sample("1", "hi", "x")]


@pytest.mark.parametrize("shape", ["lines", "list", "wrapped"])
def test_json_keeps_its_types(tmp_path, shape):
    rows = [
        {"id": 0, "input": ["a\u2028", "b"], "expected": {"n": 1}, "files": {"f": "x"}, "level": 2},
        {"id": "b", "prompt": "c", "expected": ""},
    ]
    text = {
        "lines": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "list": json.dumps(rows, indent=1),
        "wrapped": json.dumps({"samples": rows}),
    }[shape]
    assert load(tmp_path, text, "cases.json") == [
        Sample("0", ["a\u2028", "b"], {"n": 1}, files={"f": "x"}, metadata={"level": 2}),
        Sample("b", "c", ""),
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,input\n1,a\n\n1,b\n", "row 2 and row 4 both have the id '1'"),
        ("a.csv", "id;text\n1;a\n", "no column 'input' among ['id', 'text']"),
        ("a.csv", "id,input\n1,a,b\n", "row 2 has more cells"),
        ("a.csv", 'id,input\n1,"a\n2,b\n', "row 2 has a quote"),
        ("a.csv", "id,input\n1,\n", "row 2 has nothing in the column 'input'"),
        ("a.csv", "input,Input\na,b\n", "two columns named"),
        ("a.csv", "id,input\n", "no samples"),
        ("a.csv", "input\ncafé\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.xlsx", "PK", "Save the sheet as CSV"),
        ("a.jsonl", '{"input": "a"}\n{"input": }\n', "line 2 is not valid JSON"),
        ("a.json", '[{"input": 3}]', "item 1: Expected `str | array`"),
        ("a.json", "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_dataset_names_its_cause(tmp_path, name, text, message):
    with pytest.raises(Unreadable) as refused:
        load(tmp_path, text, name)
    assert message in str(refused.value) and name in str(refused.value)


CELL = st.text(' a1,;"\t|\né=', min_size=1).map(lambda text: f"a{text}z")


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_any_text_survives_a_sheet(tmp_path, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("input", "expected"), *rows])
    assert [(s.prompt, s.expected) for s in load(tmp_path, text.getvalue())] == rows
