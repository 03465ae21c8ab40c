"""A table's cells mean what their writer meant, or the table is refused with the option that settles it."""

import datetime
import json
import zipfile
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from replaydb._core.errors import InvalidInput


def column(*cells):
    return "x,y\n" + "".join(f"{cell},0.5\n" for cell in cells)


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        (['" the"', " the ", '"the " ', '" "', '""', ""], {}, [" the", "the", "the ", " ", "", None]),
        (['"12"', '"NA"', '"true"'], {}, ["12", "NA", "true"]),
        (['"1,200"', "900"], {}, [1200, 900]),
        (['"15,000"', '"64,128"'], {}, [15_000, 64_128]),
        (['"1,200,000"', "5"], {}, [1_200_000, 5]),
        (['"12,500"', "900"], {"decimal": "."}, [12_500, 900]),
        (['"12,500"', "900"], {"text": "X"}, ["12,500", "900"]),
        (["31.01.2026", "1.2.2026", "NA"], {}, ["2026-01-31", "2026-02-01", None]),
        (["\uff11\uff12", "3"], {}, [12, 3]),
        (["01.02.2026"], {}, ["2026-02-01"]),
        (["1/31/2026 1:05 PM", "2/1/2026 12:00:30 AM"], {}, ["2026-01-31 13:05:00", "2026-02-01 00:00:30"]),
        (["31/01/2026", "2026-02-01", "2026/3/4"], {}, ["2026-01-31", "2026-02-01", "2026-03-04"]),
        (["31-Jan-26", '"March 4, 2026"'], {}, ["2026-01-31", "2026-03-04"]),
        (["01/02/26"], {"dates": "mdy"}, ["2026-01-02"]),
        (["31.01.2026"], {"text": "x"}, ["31.01.2026"]),
        (["1.2.10", "3.11.4"], {}, ["1.2.10", "3.11.4"]),
        (["80/10/10", "90/5/5"], {}, ["80/10/10", "90/5/5"]),
    ],
)
def test_cells_are_read_as_they_were_meant(read, cells, options, values):
    assert read(column(*cells), **options).values["x"] == values


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (column('"12,500"', "900"), "line 2 has '12,500'.*--decimal .*--text 'x'"),
        (column('"100,200,300"'), "line 2 has '100,200,300'.*--decimal .*--text 'x'"),
        ('x,n\n"3,5",1\n"10,20",2\n', "line 2 has '3,5'.*--decimal ,.*--text 'x'"),
        (column("01/02/2026", "03/04/2026"), "line 2 has '01/02/2026'.*--dates dmy or --dates mdy"),
        (column("10.11.12"), "line 2 has '10.11.12'.*--dates .*--text 'x'"),
        ("run,a,b\nx,1,0.5\ny,2,0.7\nTotal,3,0.6\n", "line 4 has 'Total'.*--keep-totals"),
        ("name,,note\nann,a,b\nbob,c,d\n", "line 1 or line 2 could name the columns.*--header-line"),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused(read, content, message):
    with pytest.raises(InvalidInput, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("pool,n,acc\nmean,1,0.7\nmax,2,0.7\nsum,3,0.9\n", {"pool": ["mean", "max", "sum"]}),
        ('run,n\nx,"1,200"\ny,900\nTotal,"2,100"\n', {"n": [1200, 900]}),
        ("a,b\n-,-\n+,-\n", {"a": ["-", "+"]}),
        ("a,b\nx,1\n,-\n-,-\n", {"a": ["x", None, "-"], "b": [1, None, None]}),
        ("a,b\n1,2\n--,--\n3,4\n", {"a": [1, None, 3]}),
        ("a,b\n++,--\n--,--\n--,\n", {"a": ["++", "--", "--"]}),
        ("a,b\nx,y\n---,---\n", {"a": ["x", "---"]}),
        ("a,b\nx,y\na,b\n", {"a": ["x", "a"]}),
        ('x\n1\n""\n3\n', {"x": [1, None, 3]}),
        ('"a","b"\n"1",""\n"",""\n"2","x"\n', {"a": [1, 2], "b": [None, "x"]}),
        ('"id","n"\n"12",1\nNA,2\n', {"id": ["12", None]}),
        ("from,to\n13/01/2026,01/02/2026\n", {"to": ["2026-02-01"]}),
    ],
)
def test_no_row_of_data_is_taken_for_something_else(read, content, values):
    table = read(content)
    assert {name: table.values[name] for name in values} == values


def test_dashes_are_left_out_only_where_they_cannot_be_data(read):
    table = read("a,b\n---,---\nx,1\n----------\ny,2\n")
    assert table.values == {"a": ["x", "y"], "b": [1, 2]} and "rules of dashes, the first on line 2" in str(table.notes)
    with pytest.raises(InvalidInput, match=r"line 2 has only dashes.*--header-line 1"):
        read("a,b\n,-\nx,1\n")
    assert read("a,b\n,-\nx,1\n", header_line=1).values["b"] == [None, 1]


def test_an_option_that_names_nothing_is_refused(read):
    for option in "text", "skip":
        with pytest.raises(InvalidInput, match=f"'z', which --{option} names"):
            read(column(1), **{option: "x,z"})


def test_json_leaves_no_rows_out_unasked(read):
    rows = [{"x": 1}, {"x": 2}]
    for other in {"scores": [0.5, 0.7]}, {"older": {"rows": rows}}:
        with pytest.raises(InvalidInput, match=f"--skip '{min(other)}'"):
            read(json.dumps({"name": "run", "trials": rows, **other}), "a.json")
    assert read(json.dumps({"train": rows[:1], "test": rows}), "a.json", skip="train").values == {"x": [1, 2]}
    assert read('{"x": {"5": 1, "9": 2}}', "a.json").values == {"x": [1, 2], "index": [5, 9]}


def test_a_decimal_that_a_float_would_round_is_text(tmp_path, load):
    kind, long = pa.decimal128(30, 2), "12345678901234567890.12"
    table = pa.table({"short": pa.array([Decimal("0.10")], kind), "long": pa.array([Decimal(long)], kind)})
    pq.write_table(table, tmp_path / "a.parquet")
    assert load(tmp_path / "a.parquet").values == {"short": [0.1], "long": [long]}


@pytest.fixture
def workbook():
    pytest.importorskip("python_calamine")
    return pytest.importorskip("openpyxl").Workbook()


def test_a_workbook_is_read_as_its_user_sees_it(workbook, tmp_path, load):
    sheet = workbook.active
    rows = [
        ["Sweep"], [], ["model", "python", "n", "lr", "ok", "day", "typed"],
        ["big", "3.10", 1, 1e-100, True, datetime.date(2026, 1, 31), "31.01.2026"],
        [None, "3.1", 2, None, False, None, None],
        ["Total", None, 3],
    ]  # fmt: skip
    for number, row in enumerate(rows, 2):
        for place, value in enumerate(row, 2):
            sheet.cell(number, place, value)
    sheet.merge_cells("B5:B6")
    workbook.create_sheet("empty")
    workbook.create_sheet("Read me").append(["Second try"])
    workbook.save(path := tmp_path / "trials.xlsx")
    table = load(path)
    assert table.values == {
        "model": ["big", "big"], "python": ["3.10", "3.1"], "n": [1, 2], "lr": [1e-100, None], "ok": [True, False],
        "day": ["2026-01-31", None], "typed": ["2026-01-31", None],
    }  # fmt: skip
    assert "header is on line 4" in table.notes and "skipped line 7" in table.notes


def test_a_workbook_of_several_sheets_needs_one_named(workbook, tmp_path, load):
    for sheet, value in (workbook.active, 1), (workbook.create_sheet("Later"), 2):
        sheet.append(["x"])
        sheet.append([value])
    workbook.save(path := tmp_path / "trials.xlsx")
    with pytest.raises(InvalidInput, match="'Sheet', 'Later'; choose one with --sheet"):
        load(path)
    assert load(path, sheet="later").values == {"x": [2]}
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InvalidInput, match="damaged"):
        load(path)


def test_an_opendocument_sheet_is_read(workbook, tmp_path, load):
    row = "<table:table-row><table:table-cell office:value-type={}></table:table-cell></table:table-row>"
    rows = row.format('"string" office:string-value="n"') + row.format('"float" office:value="2"')
    with zipfile.ZipFile(path := tmp_path / "trials.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Sheet">{rows}</table:table>')
    assert load(path).values == {"n": [2]}
