import gzip
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jswarm
from jswarm.data.tables.encoding import Encoder
from jswarm.data.tables.files import open_table
from jswarm.data.tables.problem import read_problem
from jswarm.data.tables.table import Dialect, Table

CLEAN = "größe,weight,kind\n1.5,1200,a b\n2.25,,c\n-0.5,34000.5,a b\n4,7,c\n"
EXPECTED = {"größe": [1.5, 2.25, -0.5, 4], "weight": [1200, np.nan, 34000.5, 7], "kind": ["a b", "c", "a b", "c"]}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED_AS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "decimal commas": EUROPEAN,
    "european thousands": EUROPEAN.replace("1200", "1.200").replace("34000", "34.000"),
    "quoted thousands": CLEAN.replace("1200", '"$1,200"').replace("34000.5", '"$34,000.50"'),
    "aligned": CLEAN.replace(",,", ",?,").replace(",", "   ").replace("a b", '"a b"'),
    "spaces around": CLEAN.replace(",", " , ").replace("\n", " \n"),
    "title": "Field notes, spring\n\n" + CLEAN,
    "padded title": "Field notes,,\n,,\n" + CLEAN + ",,\nSource: us,,\n",
    "excel hint": "sep=;\n" + EUROPEAN,
    "comments": "# one, two, three\n" + CLEAN.replace("4,7", "# later\n4,7"),
    "blank rows": CLEAN.replace("\n", "\n\n"),
    "repeated header": CLEAN.replace("4,7", "größe,weight,kind\n4,7"),
    "single quotes": "'größe','weight','kind'\n1.5,'1200','a b'\n2.25,,c\n-0.5,34000.5,'a b'\n4,7,'c'\n",
    "runs of tabs": CLEAN.replace(",,", ",?,").replace(",", "\t").replace("4\t", "4\t\t"),
    "other gaps": CLEAN.replace(",,", ",NA,").replace("-0.5", "\u22125e-1"),
}


@pytest.fixture
def file(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def assert_expected(path, **options):
    pd.testing.assert_frame_equal(jswarm.read_table(path, **options), pd.DataFrame(EXPECTED), check_dtype=False)


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(file, way):
    assert_expected(file(SAVED_AS[way]))


def test_workbooks_parquet_and_gzip(file, tmp_path):
    frame = pd.DataFrame(EXPECTED)
    frame.to_parquet(tmp_path / "t.parquet")
    assert_expected(tmp_path / "t.parquet")
    assert_expected(file(gzip.compress(CLEAN.encode()), "t.csv.gz"))
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        frame.head(1).to_excel(book, sheet_name="draft")
        frame.to_excel(book, sheet_name="final", index=False, startrow=2)
        book.sheets["final"]["A1"] = "Field notes"
    assert_expected(tmp_path / "t.xlsx", sheet="final")
    with pytest.raises(ValueError, match="'draft', 'final'; choose one with --sheet"):
        jswarm.read_table(tmp_path / "t.xlsx")


def rows(template, count=20):
    return "".join(template.format(i=i, half=i + 0.5, odd=i % 2, letter="ab"[i % 2]) + "\n" for i in range(count))


@pytest.mark.parametrize(
    ("content", "names", "count"),
    [
        (rows("{half},{odd},{letter}"), ["column 1", "column 2", "column 3"], 20),
        ("0,1,2,label\n" + rows("{half},{half},{half},{letter}"), ["0", "1", "2", "label"], 20),
        ("0,1,2\n" + rows("{half},{half},{odd}"), ["0", "1", "2"], 20),
        ("left,right\n" + rows("{letter},{letter}"), ["left", "right"], 20),
        (rows("{letter},{letter}"), ["column 1", "column 2"], 20),
        ('"x" "y"\n' + rows('"{i}" {half} {letter}'), ["column 1", "x", "y"], 20),
        ("x,x,\n" + rows("{half},{odd},"), ["x", "x (column 2)", "column 3"], 20),
        ("?,?,a\n" + rows("{half},{odd},{letter}"), ["column 1", "column 2", "column 3"], 21),
    ],
)
def test_headers(file, content, names, count):
    frame = jswarm.read_table(file(content))
    assert (list(frame.columns), len(frame)) == (names, count)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
        ("400,410,420\n" + rows("{half},{half},{odd}"), "--header or --no-header"),
        ("a;b\n1,234;x\n5;y\n", "line 2 of column 'a' has '1,234'.*--decimal"),
        ("km,b\n2.092,x\n602,y\n541,y\n87,x\n", "line 2 of column 'km' has '2.092'.*--decimal"),
        ("a;b\n1.234;x\n5;y\n", "--decimal"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8\n1,2,3\n", "line 4 has 2 cells where others have 3"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8,9,1\n1,2,3\n", "line 4 has 4 cells"),
        ('a,b\n1,"x\n2,y\n3,z\n', "line 2 has a stray quotation mark"),
        ("a,b\n" + rows("{half},{odd}") + "1.2.3,1\n", "line 22 of column 'a' has '1.2.3' among numbers"),
        ("a,b\n1,2\ninf,3\n", "line 3 of column 'a' has 'inf'"),
        ("1," * 10_001, "at most 10,000"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_read_is_refused_with_its_cause(file, content, message):
    with pytest.raises(ValueError, match=message):
        jswarm.read_table(file(content))


def test_true_and_false_are_numbers_as_inputs_and_keep_their_spelling_as_labels(file):
    problem = read_problem(file("x,y\nTRUE,false\nFalse,true\n,true\n"))
    np.testing.assert_array_equal(problem.columns["x"], [1, 0, np.nan])
    assert problem.target.labels == ["false", "true"]


def test_negative_numbers_as_accounts_write_them(file):
    cells = ["(1,200.5)", "$(3)", "($4.25)", "5.5-", "(10%)", "1e-3", "-2", "7"]
    frame = jswarm.read_table(file("sum\tkind\n" + "".join(f"{cell}\ta\n" for cell in cells)))
    assert frame["sum"].tolist() == [-1200.5, -3, -4.25, -5.5, -0.1, 0.001, -2, 7]


def test_a_unit_in_every_cell_is_named_as_the_reason_for_text(file):
    problem = read_problem(file("height,code,x,kind\n" + rows("{half} cm,{i}{letter},{half},{letter}", 12)))
    assert problem.notes == ["'height' is text, as its cells end in 'cm'; remove that to use it as numbers."]


def test_options_settle_what_is_ambiguous(file):
    assert jswarm.read_table(file("a;b\n1,234;x\n5;y\n"), decimal=",").a.tolist() == [1.234, 5]
    assert jswarm.read_table(file("a;b\n1,234;x\n5;y\n"), decimal=".").a.tolist() == [1234, 5]
    assert jswarm.read_table(file("a,b\n-999,1\n2,3\n"), missing=["-999"]).a.isna().tolist() == [True, False]
    assert len(jswarm.read_table(file("400,410,420\n" + rows("{half},{half},{odd}")), header=True)) == 20


def test_columns_that_carry_nothing_or_give_the_class_away_are_left_out(file):
    header = ",orderID,price,same,name,gap,doors,y\n"
    body = "".join(f"{i},{9000 - 7 * i},{i * i},3,n{i},,{['2', '4', '5+'][i % 3]},{'ab'[i % 2]}\n" for i in range(30))
    table = file(header + body)
    problem = read_problem(table)
    assert list(problem.columns) == ["price", "doors"]
    assert problem.left_out == {
        "column 1": "a row number",
        "orderID": "an identifier",
        "same": "constant",
        "name": "text with 30 different values",
        "gap": "empty",
    }
    assert list(read_problem(table, keep=["2"], ignore=["PRICE"]).columns) == ["orderID", "doors"]


def test_a_rare_spelling_of_a_class_is_a_slip(file):
    labels = ["house"] * 20 + ["HOUSE", "house.", "A", "A", "a", "a", "\u00e9", "\u00e9", "e\u0301"]
    problem = read_problem(file("x,y\n" + "".join(f"{i + 0.5},{label}\n" for i, label in enumerate(labels))))
    assert (problem.target.labels, problem.counts.tolist()) == (["A", "a", "house", "\u00e9"], [2, 2, 22, 3])


def test_labels_keep_their_spelling_and_rows_without_one_are_counted(file):
    problem = read_problem(file("x,y\n" + "0.5,-1\n1.5,007\n2.5,10\n3.5,10.0\n4.5,?\n" * 4))
    assert problem.target.labels == ["-1", "007", "10"]
    assert problem.y.tolist() == [0, 1, 2, 2] * 4
    assert "Left out for having no target: '?' in 4 rows." in problem.notes


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        ("{half},a", {}, "single class"),
        ("{half},n{i}", {}, "20 different values"),
        ("{half},{letter}", {"target": "z"}, "no column 'z'; give one of 'x', 'y'"),
        ("{half},{letter}", {"task": "regression"}, "line 2 of column 'y' has 'a'"),
        ("{i},{letter}", {}, "'x' is a row number.*--keep"),
    ],
)
def test_problems_that_cannot_be_posed(file, template, options, message):
    with pytest.raises(ValueError, match=message):
        read_problem(file("x,y\n" + rows(template)), **options)


def test_encoding_by_hand():
    colours = pd.Series(["red", "blue", "red", "blue", "odd"], dtype="string")
    encoder = Encoder.learn({"size": np.array([1.0, 3.0, np.nan, 1.0, 3.0]), "colour": colours})
    assert encoder.names == ["size", "colour=blue", "colour=red"]
    new = Table(pd.DataFrame({"Colour": ["red", "green", None], "size": ["4", "?", "2"]}))
    np.testing.assert_allclose(encoder.encode(encoder.parse(new)), [[2, -0.4, 0.6], [0, -0.4, -0.4], [0, -0.4, -0.4]])
    sparse = Encoder.learn({"size": np.array([1.0, 3.0, np.nan, 1.0, 3.0]), "colour": colours}, sparse=True)
    np.testing.assert_allclose(sparse.encode(encoder.parse(new)).toarray(), [[2, 0, 1], [0, 0, 0], [0, 0, 0]])


def test_encodings(file):
    assert jswarm.read_table(file("price,y\n" + rows("€{half},{letter}"))).price.sum() == 200
    russian = file("город,y\nШлюз,1\nЖилищ,2\n".encode("cp1251"))
    assert jswarm.read_table(russian, encoding="windows-1251").iloc[0, 0] == "Шлюз"
    training = open_table(russian, encoding="cp1251").as_written()
    for codec in ("cp1251", "utf-8"):
        assert open_table(file("город,y\nШлюз,1\n".encode(codec), "new.csv"), training=training).names[0] == "город"
    for encoding, message in (("utf-8", "not in the encoding utf-8"), ("klingon", "no encoding 'klingon'")):
        with pytest.raises(ValueError, match=message):
            jswarm.read_table(russian, encoding=encoding)


def test_an_apostrophe_is_no_quote(file):
    assert jswarm.read_table(file("era,y\n'90s,1\n'80s,2\nO'Neil,3\n")).era.tolist() == ["'90s", "'80s", "O'Neil"]


@pytest.mark.parametrize("options", [{}, {"decimal": ","}, {"missing": ["-999"]}])
def test_typed_numbers_are_not_read_again(tmp_path, options):
    frame = pd.DataFrame({"a": [2.125, 3.125, 4.125], "b": ["1,5", 2.125, "1.200"], "y": ["p", "q", "p"]})
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    read = jswarm.read_table(tmp_path / "t.xlsx", **options)
    assert (read.a.tolist(), read.b.tolist()) == ([2.125, 3.125, 4.125], [1.5, 2.125, 1200])


@pytest.mark.parametrize(
    ("trained_on", "options", "new", "value"),
    [
        ("x,y\n2.092,a\n602,b\n", {"decimal": ","}, "x,y\n2.092,a\n", 2092),
        ("x,y\n2.092,a\n602,b\n", {"decimal": ","}, "x,y\n2.5,a\n", 2.5),
        ("x;y\n1,5;a\n2;b\n", {}, "x;y\n2,125;a\n", 2.125),
        ("x;y\n1,5;a\n2;b\n", {}, "x\n1.200\n", 1200),
        ("x;y\n1,5;a\n2;b\n", {}, "x,y\n2.125,a\n", None),
        ("x:y\n1:a\n-999:b\n", {"separator": ":", "missing": ["-999"]}, "x:y\n-999.0:a\n", np.nan),
    ],
)
def test_a_new_file_is_read_as_the_training_one_was_unless_it_shows_otherwise(file, trained_on, options, new, value):
    first = open_table(file(trained_on), **options)
    first.numbers("x")
    table = open_table(file(new), training=first.as_written())
    if value is None:
        with pytest.raises(ValueError, match="two ways"):
            table.numbers("x")
    else:
        np.testing.assert_equal(table.numbers("x"), [value])


def test_a_table_to_predict_on_keeps_its_empty_rows(file):
    assert open_table(file("T,\n,\nx,y\n1,2\n,\n\n3,4\n"), training=Dialect()).frame.index.tolist() == [4, 5, 7]
    np.testing.assert_equal(open_table(file("x\n1\n\n3\n\n"), training=Dialect()).numbers("x"), [1, np.nan, 3])


def test_na_is_a_class_among_codes_or_when_asked(file):
    def labels(*names, **options):
        body = "".join(f"{i * 7 % 12 / 2},{names[i % 3]}\n" for i in range(12))
        return read_problem(file("x,y\n" + body), **options).target.labels

    assert labels("EU", "NA", "AS") == ["AS", "EU", "NA"]
    assert labels("EU", "NA", "AS", missing=["NA"]) == ["AS", "EU"]
    assert labels("YES", "NA", "NO") == ["NO", "YES"]
    assert labels("EMEA", "NA", "APAC", not_missing=["NA"]) == ["APAC", "EMEA", "NA"]
    encoder = Encoder.learn({"region": pd.Series(["NA", "EU"] * 2, dtype="string")})
    assert encoder.expand(pd.DataFrame({"region": ["NA"]})).tolist() == [[0, 1]]


@pytest.mark.skipif("JSWARM_DATA" not in os.environ, reason="JSWARM_DATA is unset")
@pytest.mark.parametrize(
    ("name", "target", "count", "inputs", "classes"),
    [
        ("tables/wine.data", "1", 178, 13, 3),
        ("tables/winequality-red.csv", None, 1599, 11, 0),
        ("tables/glass.data", None, 214, 9, 6),
        ("tables/sonar.csv", None, 208, 60, 2),
        ("tables/ionosphere.csv", None, 351, 33, 2),
        ("tables/auto-mpg.data", "1", 398, 7, 0),
        ("tables/penguins.csv", "species", 344, 7, 3),
        ("tables/Maternal Health Risk Data Set.csv", None, 1014, 6, 3),
        ("uci/iris.data", None, 150, 4, 3),
        ("uci/bezdekIris.data", None, 150, 4, 3),
        ("uci/breast-cancer-wisconsin.data", None, 699, 9, 2),
        ("uci/lung-cancer.data", "1", 32, 56, 3),
    ],
)
def test_published_files(name, target, count, inputs, classes):
    problem = read_problem(Path(os.environ["JSWARM_DATA"]) / name, target=target)
    assert (len(problem.y), len(problem.columns), len(problem.target.labels or [])) == (count, inputs, classes)
