import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.torch import save_file

from fastatlas.cli.files import read_rows
from fastatlas.cli.table import TextOptions

ROWS = [[0.5, -1234.25], [3.0, 4.5], [-6.0, 0.07]]
PLAIN = "0.5,-1234.25\n3,4.5\n-6,7e-2\n"
FORMS = {
    "plain": PLAIN,
    "header": "x,y\n" + PLAIN,
    "Windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old Mac": PLAIN.replace("\n", "\r"),
    "spaces after commas": PLAIN.replace(",", ", "),
    "tabs": "first axis\tsecond axis\n" + PLAIN.replace(",", "\t"),
    "aligned": "first axis   second axis\n" + PLAIN.replace(",", "    "),
    "decimal commas": "sep=;\nx;y\n" + PLAIN.replace(",", ";").replace(".", ","),
    "decimal commas and spaces": PLAIN.replace(",", " ").replace(".", ","),
    "quoted, with thousands": '"x, in m","y"\n"0.5","-1,234.25"\n"3","4.5"\n"-6","0.07"',
    "European thousands": "0,5;-1.234,25\n3;4,5\n-6;0,07",
    "spaced thousands": "0.5\t\N{MINUS SIGN}1 234.25\n3\t4.5\n-6\t0.07",
    "Swiss thousands": "0.5;-1\u2019234.25\n3;4.5\n-6;0.07",
    "titles and blank rows": "Run 7 of 2024\n\nx,y\n" + PLAIN.replace("\n", "\n,\n\n"),
    "comments": "# x,y\n" + PLAIN + "# end",
    "trailing delimiters": PLAIN.replace("\n", ",\n"),
    "an empty margin": ",x,y\n,0.5,-1234.25\n,3,4.5\n,-6,0.07",
    "a wide margin and no header": "".join(f",,{line}\n" for line in PLAIN.split()),
    "joined files": "x,y\n" + PLAIN.replace("\n", "\nx,y\n", 1),
    "pandas": ",x,y\n7,0.5,-1234.25\n2,3,4.5\n4,-6,0.07",
    "pandas, unnamed columns": ",0,1\n0,0.5,-1234.25\n1,3,4.5\n2,-6,0.07",
    "pandas, a fractional index": ",x,y\n0.1,0.5,-1234.25\n0.2,3,4.5\n0.3,-6,0.07",
    "pandas, numbers for names": ",400,410\n0,0.5,-1234.25\n1,3,4.5\n2,-6,0.07",
    "R, filtered": '"x" "y"\n"5" 0.5 -1234.25\n"7" 3 4.5\n"12" -6 0.07',
    "R, named rows": "x y\na 0.5 -1234.25\nb 3 4.5\nc -6 0.07",
    "R": '"x" "y"\n"1" 0.5 -1234.25\n"2" 3 4.5\n"3" -6 0.07',
}


def read(tmp_path, text, encoding="utf-8", /, **options):
    path = tmp_path / "data.csv"
    path.write_bytes(text.encode(encoding))
    return read_rows(path, None, TextOptions(**options))


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_table(tmp_path, form):
    assert read(tmp_path, FORMS[form])[0].tolist() == ROWS


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    arrays(float, st.tuples(st.integers(1, 6), st.integers(2, 5)), elements=st.floats(-1e30, 1e30)),
    st.sampled_from(",;\t |"),
    st.booleans(),
)
def test_any_table_comes_back_exactly(tmp_path_factory, table, delimiter, header):
    lines = [[f"c{i}" for i in range(table.shape[1])]] * header + [map(repr, row) for row in table.tolist()]
    rows, _ = read(tmp_path_factory.getbasetemp(), "\n".join(map(delimiter.join, lines)))
    np.testing.assert_array_equal(rows, table)


@pytest.mark.parametrize(
    ("first", "rest"),
    [
        ("0,1", "5,7\n"),
        ("1,2,3", "5,7,6\n"),
        ("0,1", "0.1,0.99\n"),  # a circle, or pandas' header above one
        ("0,1", PLAIN),
        ("1,2,3", "9.5,7.5,6.5\n"),
        ("400,410", PLAIN * 4),
        ("450,650", "0.1,0.2\n" * 3),
        ("0.4,0.5,0.6,0.7,0.8,0.9", "0.1,0.8,0.3,0.9,0.2,0.5\n"),
        ("400.5,410.5", "0.1,0.2\n0.3,0.1\n" * 6),
        ("450,550,650", "100,200,900\n800,30,70\n" * 6),
        ("0.2,0.3,0.5,0.9", "0.1,0.8,0.3,0.9\n0.7,0.2,0.6,0.1\n" * 6),
        ("2,0,1", "0.1,0.8,0.3\n1.7,0.2,1.6\n" * 6),
    ],
)
@pytest.mark.parametrize("title", ["", "Spectra\n", "# by the new lamp\n"])
def test_a_first_row_that_may_be_a_header_is_asked_about(tmp_path, title, first, rest):
    text, line = f"{title}{first}\n{rest}", 1 + bool(title)
    expected = np.loadtxt(text.splitlines()[line - 1 :], delimiter=",", ndmin=2).tolist()
    with pytest.raises(ValueError, match=f"line {line} may be a header.*--skip-lines {line}.*--no-header"):
        read(tmp_path, text)
    assert read(tmp_path, text, no_header=True)[0].tolist() == expected
    assert read(tmp_path, text, skip_lines=line)[0].tolist() == expected[1:]
    names = ",".join("abcdef"[: len(expected[0])])
    assert read(tmp_path, f"{names}\n{first}\n{rest}")[0].tolist() == expected


@pytest.mark.parametrize(("start", "fmt"), [((5, 0), "%g"), ((3, 1), "%g"), ((0, 1), "%.18e")])
def test_a_curve_may_start_at_whole_numbers(tmp_path, start, fmt):
    turn = np.linspace(0, 6, 15)
    np.savetxt(tmp_path / "curve.txt", start + 2 * np.c_[np.sin(turn), np.cos(turn) - 1], fmt)
    rows, _ = read_rows(tmp_path / "curve.txt", None, TextOptions())
    assert rows.tolist() == np.loadtxt(tmp_path / "curve.txt").tolist()


def test_one_column_with_decimal_commas(tmp_path):
    assert read(tmp_path, "x\n1,5\n2,25\n-0,5\n3,07")[0].tolist() == [[1.5], [2.25], [-0.5], [3.07]]


def test_rows_that_are_commented_out_are_no_labels(tmp_path):
    assert read(tmp_path, ",x\n0,0.5\n1,0.1\n" + "#2,0.7\n" * 9)[0].tolist() == [[0.5], [0.1]]


def test_a_named_counter_is_kept_with_a_note(tmp_path):
    rows, notes = read(tmp_path, "id,x\n1,0.5\n2,0.1\n3,0.7")
    assert rows.shape == (3, 2) and "--columns 2-" in notes[-1]


def test_lines_that_are_passed_over_get_a_note(tmp_path):
    assert "2 line(s) among the data" in read(tmp_path, PLAIN + ",\n# pause\n" + PLAIN)[1][-1]
    assert read(tmp_path, PLAIN * 4 + "\n")[1] == []


def test_a_colour_is_no_comment(tmp_path):
    assert read(tmp_path, "red,1,2\n#ff0000,3,4", columns="2-")[0].tolist() == [[1, 2], [3, 4]]


def test_comments_beside_labels_that_start_with_a_hash(tmp_path):
    text = "# made today\n##ing,1.5,2\n# cat,9,9\nthe,3,4\n#pause\n#,5,6"
    assert read(tmp_path, text, columns="2-")[0].tolist() == [[1.5, 2], [3, 4], [5, 6]]
    assert read(tmp_path, "#9,9\n" + PLAIN + "#8,8\n# 7,7")[0].tolist() == ROWS


def test_numpys_header_names_the_columns(tmp_path):
    assert read(tmp_path, "# made today\n# y,x\n" + PLAIN, columns="x,y")[0][:, ::-1].tolist() == ROWS


def test_the_whole_file_settles_the_layout(tmp_path):
    assert read(tmp_path, "0;7\n" * 900 + "1,250;2,5")[0][-1].tolist() == [1.25, 2.5]
    assert read(tmp_path, "1,250;7\n" * 900 + "1,250;2.5")[0][0].tolist() == [1250, 7]
    assert read(tmp_path, "a line of the preamble\n" * 300 + PLAIN * 100)[0].tolist() == ROWS * 100
    assert read(tmp_path, "Key 1 = 2\n" * 400 + "x,y\n" + PLAIN * 100)[0].tolist() == ROWS * 100
    assert read(tmp_path, "index,x\n" + "7,1\n" * 900 + "0.5,1")[0].shape == (901, 2)
    with pytest.raises(ValueError, match=r"line 901: the comma in '1,250'"):
        read(tmp_path, "0;7\n" * 900 + "1,250;2")


def test_an_endless_line_is_refused_before_it_is_split(tmp_path):
    with pytest.raises(ValueError, match="line 2 is over 16,777,216 characters"):
        read(tmp_path, "x,y\n" + "0.5," * 5_000_000)


def test_other_formats_are_named(tmp_path):
    with pytest.raises(ValueError, match="npz files are not read"):
        read_rows(tmp_path / "a.npz", None, TextOptions())


@pytest.mark.parametrize("columns", ["x,y", "2-3", "2, y"])
def test_chosen_columns(tmp_path, columns):
    text = "name,x,y,remark\na,0.5,-1234.25,odd\nb,3,4.5,\nc,-6,0.07,"
    assert read(tmp_path, text, columns=columns)[0].tolist() == ROWS


def test_options_settle_what_the_file_cannot(tmp_path):
    assert read(tmp_path, "1,234;5", decimal=",")[0].tolist() == [[1.234, 5]]
    assert read(tmp_path, "1,234;5", decimal=".")[0].tolist() == [[1234, 5]]
    assert read(tmp_path, "3,points\n" + PLAIN, skip_lines=1)[0].tolist() == ROWS
    assert read(tmp_path, PLAIN.replace(",", "\t\t"), delimiter="space")[0].tolist() == ROWS
    assert read(tmp_path, "µm,°\n" + PLAIN, "cp1252")[0].tolist() == ROWS
    assert read(tmp_path, PLAIN, "utf-16", encoding="utf-16")[0].tolist() == ROWS
    with pytest.raises(ValueError, match="--encoding utf-16"):
        read(tmp_path, PLAIN, "utf-16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n" + PLAIN * 100 + "1,nan", r"line 302, column 2 \('y'\): expected a finite number"),
        ("1e999,1\n" + PLAIN, "line 1, column 1: expected a finite number"),
        ("n/a,1\n" + PLAIN, "line 1, column 1: .* text 'n/a'"),
        ("x,y\nNA,NA\n" + PLAIN, "line 2, column 1 .* text 'NA'"),
        (PLAIN + "#N/A,1", "line 4, column 1: .* text '#N/A'"),
        (PLAIN + "1_0,1", "line 4, column 1: .* text '1_0'"),
        (PLAIN + ",1", "line 4, column 1: the value is missing"),
        ("x,y,kind\n1.5,2,cat\n3,4,dog", r"line 2, column 3 \('kind'\): .* text 'cat'.*--columns"),
        (PLAIN + "1,2,3", "line 4: a ragged row, with 3 values where others have 2"),
        (PLAIN + "1", "line 4, column 2: .* ragged row"),
        ("1\n" + PLAIN, "line 1, column 2: .* ragged row"),
        ("1 2 3\n4 5 6\n7 8", "line 3: a ragged row"),
        ("1,234;5,678", "line 1: the comma in '1,234' .* --decimal"),
        ("My data\n1 2 3\n1 5 6\n7 8 9", "no name for 1 column"),
        (PLAIN * 4 + "-10,-4918.72", "the last row is the sum of the others"),
        (',x,y\na,1,2\n"b\nc",3,4', "line 3.*A cell in quotes must end on the line"),
        ("1,2\n3,4\nx,y,z\n" + "5,6,8\n" * 4, "line 1, column 3 ?.* ragged row"),
        ("987;1.234", "line 1: the point in '1.234' .* --decimal"),
        ("987\t5\n1.234\t6", "line 2: the point in '1.234' .* --decimal"),
        ("0,0.5\n1,0.1\n2,0.7\n3,0.2", "look like row labels"),
        ('x,y\n3,"1;2"\n6,"4;5"', "line 2, column 2 .* text '1;2'"),
        ("0\n0.5\n0.7", "line 1 may be a header"),  # pandas' name for a single column
        ("b,g,r\n443,560,665\n" + "0.1,0.3,0.2\n" * 10, "line 2 may be a header"),
        ("a,b,c,d,e,f\n2,3,5,6,7,8\n" + "1,9,2,8,3,7\n9,1,8,2,7,3\n" * 5, "line 2 may be a header"),
        (",1069,3134\n4293,2476,633\n333,1483,2062", "line 1, column 1: the value is missing"),
        ("x,y\n#DIV/0!,#DIV/0!\n" + PLAIN, "line 2, column 1 .* text '#DIV/0!'"),
        (",x,y,z\na,1,,\nb,1,2,3\nc,4,5,6", "line 2, column 3 .* missing"),
        (",1.5,2.5\n3,4,5\n3,6,7\n8,9,1", "line 1"),
        ('1,"' + "2" * 200_000, "expected delimited text"),
        ("0,5;1,5\n2,5;1.5", "line 2, column 2"),
        ("x,y\n", "found none"),
        ("\n", "no rows"),
    ],
    ids=lambda value: value[:40],
)
def test_faults_are_placed(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("columns", "message"), [("z", "the header has 'x', 'y'"), ("0-2", "between 1 and 2")]
)
def test_unknown_columns(tmp_path, columns, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, FORMS["header"], columns=columns)


def test_a_missing_value_in_the_only_chosen_column(tmp_path):
    with pytest.raises(ValueError, match=r"line 3, column 1 .* missing"):
        read(tmp_path, "x,y\n0.5,1\n,2\n0.7,3", columns="x")


def test_npy_is_mapped(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(ROWS))
    rows, _ = read_rows(tmp_path / "a.npy", None, TextOptions())
    assert isinstance(rows, np.memmap) and rows.tolist() == ROWS


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(5), r"rank 1 with shape \[5\]"),
        (np.zeros((2, 3, 4)), "rank 3"),
        (np.zeros((2, 2), complex), "real numbers"),
        (np.array([[{}]]), "file of numbers"),
    ],
)
def test_wrong_arrays(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ValueError, match=message):
        read_rows(tmp_path / "a.npy", None, TextOptions())


def test_an_npy_header_with_an_absurd_shape(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**30, 3)}
        )
    with pytest.raises(ValueError, match="expected a complete"):
        read_rows(tmp_path / "a.npy", None, TextOptions())


def test_safetensors(tmp_path):
    path = tmp_path / "a.safetensors"
    save_file({"a": torch.eye(2, dtype=torch.bfloat16)}, path)
    assert read_rows(path, None, TextOptions())[0].tolist() == [[1, 0], [0, 1]]
    save_file({"a": torch.eye(2), "b": torch.ones(1, 2)}, path)
    assert read_rows(path, "b", TextOptions())[0].tolist() == [[1, 1]]
    with pytest.raises(ValueError, match=r"--tensor .* 'a', 'b'"):
        read_rows(path, None, TextOptions())
    with pytest.raises(ValueError, match="apply only to text"):
        read_rows(path, "a", TextOptions(columns="1"))


@pytest.mark.parametrize("name", ["a.npy", "a.safetensors"])
@pytest.mark.parametrize("kept", [0, 20, -4])
def test_truncated_files(tmp_path, name, kept):
    np.save(tmp_path / "a.npy", np.eye(3))
    save_file({"a": torch.eye(3)}, tmp_path / "a.safetensors")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    with pytest.raises(ValueError, match="expected a complete"):
        read_rows(tmp_path / name, None, TextOptions())
