import math

import pytest

from replaydb._core.errors import FileMissing, InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.chunk import find_column
from replaydb._files.formats import open_source

CLEAN = 'name,lr,layers,ok\nalpha,0.001,3,true\n"béta, two",1234.5,12,false\n007,-0.75,,true\n'
VALUES = {
    "name": ["alpha", "béta, two", "007"],
    "lr": [0.001, 1234.5, -0.75],
    "layers": [3, 12, None],
    "ok": [True, False, True],
}
TYPES = {"name": "text", "lr": "float64", "layers": "int64", "ok": "bool"}
SEMICOLONS = CLEAN.replace(",", ";").replace('"béta; two"', "béta, two")
GERMAN = SEMICOLONS.replace(".", ",")

SAVED_AS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.strip(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "bars": SEMICOLONS.replace(";", "|"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\u00a0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "title": "Sweep, second try\n\n" + CLEAN,
    "padded title": "Sweep,,,\nRows,3,,\n,,,\n" + CLEAN,
    "long preamble": "Exported,today\n" * 5 + CLEAN,
    "title over decimal commas": "Sweep\n" + GERMAN,
    "monitor comment": '#{"t_start": 1.5, "env_id": "x", "a": 1, "b": 2}\n' + CLEAN,
    "commented header": "# " + CLEAN,
    "group names": "run,,settings,\n" + CLEAN,
    "code fence": f"```csv\n{CLEAN}```\n",
    "empty rows": "\n" + CLEAN.replace("\n", "\n  \n,,,\n\n"),
    "dashes below the header": CLEAN.replace("ok\n", "ok\n,-,---,\n"),
    "spaces": CLEAN.replace(",", " , ").replace("a ,  t", "a, t").replace('\n"', '\n  "'),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": CLEAN.replace("e\n", "e,\n"),
    "letter case": CLEAN.replace("true", "TRUE").replace("false", "False"),
    "missing word": CLEAN.replace(",,", ",N/A,"),
    "joined files": CLEAN.replace("007", "\ufeffname,lr,layers,ok\n007"),
    "totals": CLEAN + "Total,1233.751,15,\n",
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, how):
    table = read(SAVED_AS[how])
    assert (table.values, table.types) == (VALUES, TYPES)


@pytest.mark.parametrize(
    ("how", "note"),
    [
        ("title", "header is on line 3"),
        ("windows-1252", "Windows-1252"),
        ("utf-16", "UTF-16"),
        ("utf-16 without a mark", "UTF-16"),
        ("utf-32", "UTF-32"),
        ("decimal commas", "decimal mark in 'lr'"),
        ("missing word", "line 4 has 'N/A'"),
        ("totals", "line 5"),
        ("joined files", "line 4"),
    ],
)
def test_every_liberty_taken_is_noted(read, how, note):
    assert note in read(SAVED_AS[how]).notes
    assert read(CLEAN).notes == ""


@pytest.mark.parametrize(
    ("cells", "dtype", "values"),
    [
        (["01", "10"], "text", ["01", "10"]),
        (["9007199254740993", "-5"], "int64", [9007199254740993, -5]),
        (["18446744073709551615", "+1"], "uint64", [2**64 - 1, 1]),
        (["18446744073709551615", "-1"], "text", ["18446744073709551615", "-1"]),
        (["123456789012345678901234567891", "1"], "text", ["123456789012345678901234567891", "1"]),
        (["9007199254740993", "0.5"], "text", ["9007199254740993", "0.5"]),
        (["inf", "-Infinity", "1E+3", ".5"], "float64", [math.inf, -math.inf, 1000, 0.5]),
        (["9" * 5000, "0.5"], "text", ["9" * 5000, "0.5"]),
        (["12e4567", "1"], "text", ["12e4567", "1"]),
        (["19751736_1", "0x10"], "text", ["19751736_1", "0x10"]),
        (["None", "relu", ""], "text", ["None", "relu", None]),
        (["", ""], "float64", [None, None]),
        (['"64,128"', '"32,256"'], "text", ["64,128", "32,256"]),
        (['"3,5"', "7"], "text", ["3,5", "7"]),
        (['"[1, 2]"', "", '"[3, 4]"'], ("int64", 2), [[1, 2], None, [3, 4]]),
        (["[1.5]", "[]"], ("float64", None), [[1.5], []]),
        (["[a]", "[1]"], "text", ["[a]", "[1]"]),
        (['"a\r\nb ""c"""', 'd\0e 5"'], "text", ['a\r\nb "c"', 'd\0e 5"']),
    ],
)
def test_no_value_is_changed_by_its_type(read, cells, dtype, values):
    table = read("x,y\n" + "".join(f"{cell},0.5\n" for cell in cells))
    assert (table.types["x"], table.values["x"]) == (dtype, values)


@pytest.mark.parametrize("plain_rows", [0, 16_382, 20_000])  # the middle one has a letter across two blocks
@pytest.mark.parametrize(
    ("encoding", "word"),
    [("utf-8", "✓"), ("utf-8", "coding: cp1252 é"), ("cp1252", "±°"), ("utf-16", "晨😀"), ("utf-16-le", "“x”")],
)
def test_the_encoding_is_found_from_a_few_symbols_anywhere(read, encoding, word, plain_rows):
    table = read(("name,n\n" + "x,1\n" * plain_rows + f"{word},2\n" * 2).encode(encoding))
    assert table.values["name"][plain_rows:] == [word] * 2
    assert (table.notes == "") == (encoding == "utf-8")


def test_another_code_page_is_never_garbled_silently(read):
    for word, encoding in ("Привет", "cp1251"), ("学习率", "gbk"), ("βήτα", "cp1253"):
        with pytest.raises(InvalidInput, match=r"as Windows-1252 line 2 would be .* --encoding"):
            read(f"a,b\n1,{word}\n".encode(encoding))


def test_nan_is_a_value_and_an_empty_cell_is_not(read):
    nan, absent = read("x,y\nNaN,1\n,2\n").values["x"]
    assert math.isnan(nan) and absent is None


def test_types_come_from_the_whole_file(read):
    table = read("a,b,c\n" + "1,2,3\n" * 40_000 + "0.5,002,about 3\n")
    assert table.types == {"a": "float64", "b": "text", "c": "text"}
    assert "line 40002 has 'about 3'" in table.notes


@pytest.mark.parametrize(
    ("content", "values"),
    [
        (",value\n0,0.5\n", {"column_1": [0], "value": [0.5]}),
        (",0,1\n0,0.5,2\n", {"column_1": [0], "0": [0.5], "1": [2]}),
        ("a,,c\nx,1,2\n", {"a": ["x"], "column_2": [1], "c": [2]}),
        ("Q,q\n1,2\n", {"Q": [1], "q": [2]}),
        ("#,name\n1,x\n", {"#": [1], "name": ["x"]}),
        ("color,n\n#fff,1\n", {"color": ["#fff"], "n": [1]}),
        ("note\na;b\nc\n", {"note": ["a;b", "c"]}),
        ("a,b\n", {"a": [], "b": []}),
        ("loss,n\nl1,1\nl2,2\ntotal,7\n", {"loss": ["l1", "l2", "total"], "n": [1, 2, 7]}),
    ],
)
def test_unusual_tables(read, content, values):
    assert read(content).values == values


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n1,2\n\n1,2,3\n", "line 4 has 3 cells .* line 1 has 2"),
        ("a,b,c\n1,2,3\n4,5\n", "line 3 has 2 cells"),
        ("a,b\n1,5,2\n3,5,4\n", "line 2 has 3 cells"),
        ('a,b\n"x\ny",1\n2,"open\n3,4\n', "line 4 has a quote"),
        ('a,b\n1,"open\n2,"x"\n', "line 2 has a quote"),
        ("a,a\n1,2\n", "line 1 names 2 columns 'a'"),
        ("x,0.5,3\ny,0.7,4\n", "no header: line 1 .* '0.5'.* --header-line"),
        ("n,t,m\n,s,kg\nx,1,2\n", "line 2 has 's' and 'kg'"),
        ("a;b\nx;1\ny;1.234\n", "line 3 has '1.234'.* --decimal"),
        ("a;b\nx;1,234\n", "line 2 has '1,234'.* --decimal"),
        ("a,b\n1,報酬\n2,、\n".encode("shift_jis"), "line 2 .* --encoding"),
        ("a,b\n1,é\n".encode() + b"2,e\n" * 20_000 + "2,é\n".encode("cp1252"), "not UTF-8.* --encoding"),
        (b"\x1f\x8b\x08\0", "gzip"),
        (",".join(f"c{n}" for n in range(10_001)), "10,000 columns"),
    ],
    ids=range(15),
)
def test_a_broken_or_ambiguous_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(InvalidInput, match=f"data.csv.*{message}"):
        read(content)


def test_options_settle_what_is_ambiguous(read):
    assert read("a;b\nx;1.234\n", decimal=".").values["b"] == [1.234]
    assert read("a;b\nx;1.234\n", decimal=",").values["b"] == [1234]
    assert read("a,b\n1,Привет\n".encode("cp1251"), encoding="cp1251").values["b"] == ["Привет"]
    assert read("Title\nm,0.1,0.5\nx,1,2\n", header_line=2).values == {"m": ["x"], "0.1": [1], "0.5": [2]}
    assert read("a  b\n1  2\n", separator=" ").values == {"a": [1], "b": [2]}


@pytest.mark.parametrize(
    "option",
    [
        {"separator": "ab"},
        {"decimal": "x"},
        {"encoding": "hex"},
        {"format": "doc"},
        {"dates": "ydm"},
        {"header_line": 0},
    ],
)
def test_a_bad_option_is_refused(read, option):
    with pytest.raises(InvalidInput, match=repr(*option.values())):
        read(CLEAN, **option)


def test_a_row_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("replaydb._files.csv.rows.MAX_ROW_BYTES", 1000)
    with pytest.raises(InvalidInput, match=r"line 2 is larger .* quote left open"):
        read('a,b\n1,"x\n' + "1,2\n" * 1000)


@pytest.mark.parametrize("name", ["run[1]*?.csv", 'it\'s "x".CSV', "晨.txt"])
def test_a_file_name_is_only_a_name(read, save, name):
    save("other\n1\n", "run1ab.csv")
    assert read(CLEAN, name).values == VALUES


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(FileMissing, match=r"none\.csv"):
        open_source(tmp_path / "none.csv")
    with pytest.raises(InvalidInput, match="not a regular file"):
        open_source(tmp_path)


def test_the_fingerprint_follows_the_content(save):
    def fingerprint(content, name):
        with open_source(save(content, name)) as source:
            return source.fingerprint

    assert fingerprint(CLEAN, "a.csv") == fingerprint(CLEAN, "b.csv") != fingerprint(GERMAN, "a.csv")


@pytest.mark.parametrize("addition", ["2\n", "word\n"])
def test_a_file_that_changes_between_passes_is_refused(save, addition):
    with open_source(save("a\n1\n")) as source:
        save("a\n1\n" + addition)
        with pytest.raises(InvalidInput, match="changed"):
            next(source.chunks())


def test_find_column_prefers_the_exact_name():
    upper, lower, ppl, nested = columns = [
        Spec(path, "int64") for path in [("Qa",), ("qa",), ("Valid ppl",), ("obs", "pos")]
    ]
    names = ["Qa", "qa", " valid  PPL", "obs.pos"]
    assert [find_column(columns, name) for name in names] == [upper, lower, ppl, nested]
    with pytest.raises(InvalidInput, match="any of the columns 'Qa', 'qa'"):
        find_column(columns, "QA")
    with pytest.raises(InvalidInput, match=r"no column 'loss'.*'Valid ppl'"):
        find_column(columns, "loss")
