"""Many kinds of table, by many writers. Only a file that can be read in two ways is refused."""

import itertools

import numpy as np
import pandas as pd
import pytest

from fastatlas.cli.table import TextOptions, read_table
from tests.fitting.helpers import slow_but_first

N_ROWS = 40
RNG = np.random.default_rng(7)
TURN = np.linspace(0, 2 * np.pi, N_ROWS, endpoint=False)
TABLES = {
    "floats": RNG.normal(size=(N_ROWS, 3)),
    "circle": np.c_[np.cos(TURN), np.sin(TURN)].round(5),
    "sizes": RNG.normal(size=(N_ROWS, 4)) * 10.0 ** RNG.integers(-12, 12, (N_ROWS, 4)),
    "rising spectra": RNG.random((N_ROWS, 12)).cumsum(1).round(4),
    "zeros at first": np.r_[np.zeros((N_ROWS - 3, 3)), 1 + RNG.random((3, 3)).round(2)],
    "pixels": RNG.integers(0, 256, (N_ROWS, 5)),
    "counts": RNG.poisson(0.5, (N_ROWS, 9)),
}
LABELS = {
    "none": None,
    "default": np.arange(N_ROWS),
    "shuffled": RNG.permutation(N_ROWS),
    "repeated": np.arange(N_ROWS) % 20,
    "times": pd.date_range("2024-01-01", periods=N_ROWS, freq="7h"),
    "word pieces": ["##ing", "play", "#", "1990", "a, b", '"', "#ff0000", "##1"] * (N_ROWS // 8),
    "hashtags": [f"#{i}" for i in range(N_ROWS)],
}
FORMATS = [{"sep": sep} for sep in ",;\t |"] + [{"sep": sep, "decimal": ","} for sep in ",;\t "]
FORMATS += [{"quoting": 1}, {"quoting": 2, "lineterminator": "\r\n"}]


def headers(width):
    return {
        "names": [f"x{i}" for i in range(width)],
        "default": range(width),
        "wavelengths": range(400, 400 + 10 * width, 10),
        "none": None,
    }


def read(path, text, **options):
    path.write_bytes(text.encode())
    return read_table(path, TextOptions(**options))[0].tolist()


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)], ids=["some", "all"])
@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("kind", TABLES)
def test_pandas(tmp_path, kind, labels, stride):
    table, index, path = TABLES[kind], LABELS[labels], tmp_path / "table.csv"
    cases = list(itertools.product(headers(table.shape[1]).items(), FORMATS))
    for (header, columns), form in cases[list(TABLES).index(kind) % stride :: stride]:
        frame = pd.DataFrame(table, index, columns)
        text = frame.to_csv(index=index is not None, header=columns is not None, **form)
        cure = {}  # for a file that does not say what its first column or its first row is
        if index is not None and header == "none":
            cure = {"columns": "2-"}
        elif index is None and header in ("default", "wavelengths"):
            cure = {"skip_lines": 1}
        elif (
            header == "wavelengths" and form.get("sep") == " "
        ):  # which looks like a row with a value missing
            cure = {"skip_lines": 1, "columns": "2-"}
        try:
            found = read(path, text)
        except ValueError as error:
            assert cure and f"--{next(iter(cure)).replace('_', '-')}" in str(error), (header, form, error)
            found = read(path, text, **cure)
        assert found == table.tolist(), (header, form)


@pytest.mark.parametrize("kind", slow_but_first(TABLES))
def test_numpy(tmp_path, kind):
    path, names = tmp_path / "table.txt", headers(TABLES[kind].shape[1])["names"]
    for fmt, delimiter, comments, named in itertools.product(
        ["%.18e", "%g", "%12.4f", "%+.6E"], [" ", ",", ", ", "\t", ";"], ["# ", "#", ""], [True, False]
    ):
        header = "The 7 runs\n" + delimiter.join(names) if named else ""
        np.savetxt(
            path, TABLES[kind], fmt, delimiter, header=header, footer=comments and "end", comments=comments
        )
        expected = [[float(fmt % value) for value in row] for row in TABLES[kind]]
        assert read_table(path, TextOptions())[0].tolist() == expected, (fmt, delimiter, comments, named)


@pytest.mark.parametrize(
    ("delimiter", "thousands", "mark"),
    [(",", ",", "."), (";", ".", ","), (";", "\N{NO-BREAK SPACE}", ","), (";", "'", "."), ("\t", " ", ",")],
)
@pytest.mark.parametrize("top", [[], [["Sales, 2024"], []], [["Rate", "1000"], ["Gain", "2"]]], ids=str)
def test_spreadsheets(tmp_path, delimiter, thousands, mark, top):
    table = (5000 * TABLES["floats"]).round(2)
    marks = str.maketrans({",": thousands, ".": mark})
    rows = [[f"{value:,.2f}".translate(marks) for value in row] for row in table]
    cells = pd.DataFrame([(row + [""] * 4)[:4] for row in [*top, list("xyz"), ["mm"] * 3, *rows, []]])
    text = "\ufeff" + cells.to_csv(sep=delimiter, header=False, index=False, lineterminator="\r\n")
    assert read(tmp_path / "table.csv", text) == table.tolist()


@pytest.mark.parametrize("kind", ["floats", "pixels"])
def test_a_named_index_or_column_beside_numbered_ones(tmp_path, kind):
    frame, path = pd.DataFrame(TABLES[kind]), tmp_path / "table.csv"
    expected, width = TABLES[kind].tolist(), frame.shape[1]
    assert read(path, frame.to_csv(index_label="id"), columns="2-") == expected
    assert read(path, frame.assign(label=3).to_csv(index=False), columns=f"1-{width}") == expected


def test_a_grid_is_not_taken_for_row_labels(tmp_path):
    frame = pd.DataFrame([(x, y, np.sin(x * y)) for y in range(8) for x in range(8)], columns=list("xyz"))
    assert read(tmp_path / "table.csv", frame.to_csv(index=False)) == frame.to_numpy().tolist()


def test_a_time_or_an_index_beside_large_integers_is_asked_about(tmp_path):
    path, times = tmp_path / "table.csv", np.arange(N_ROWS) / 30
    large = pd.DataFrame(np.random.default_rng(0).integers(10**7, size=(N_ROWS, 3)), LABELS["shuffled"])
    for text in (
        pd.DataFrame(TABLES["floats"], times, list("xyz")).to_csv(index_label="Time (s)"),
        pd.DataFrame(TABLES["floats"], 1000 * times).to_csv(header=False),
        large.to_csv(header=False),
    ):
        with pytest.raises(ValueError, match=r"look like row labels.*--columns 2-"):
            read(path, text)
    assert read(path, large.to_csv(header=False, index=False)) == large.to_numpy().tolist()
    curve = pd.DataFrame({"x": times, "y": np.sin(times)})
    assert read(path, curve.to_csv(index=False)) == curve.to_numpy().tolist()
