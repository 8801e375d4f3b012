"""A label file reads the same however a spreadsheet saved it."""

import pytest

from pinprick import InputError
from pinprick.sources.classes import ClassNames
from pinprick.sources.labelling import given_labels, model_labels
from pinprick.sources.typed import read_text

IMAGES = ["cats/café, au lait.png", "dogs/0042.JPG", "dogs/=1+1.png"]
ROWS = [("image", "label"), ("cats/café, au lait.png", "2"), ("dogs/0042.JPG", "0"), ("dogs/=1+1.png", "1")]
CLASSES = ClassNames(3, ["great dane", "pug", "tabby"])


def table(rows=ROWS, separator=",", end="\n"):
    return "".join(separator.join(f'"{cell}"' if separator in cell else cell for cell in row) + end for row in rows)


def read(tmp_path, content, images=IMAGES):
    (tmp_path / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return model_labels(given_labels(tmp_path / "labels.csv", images, True, CLASSES, False), CLASSES, False, "")[0]


def renamed(*names):
    return table([ROWS[0], *zip(names, "201", strict=True)])


SAME = {
    "plain": table(),
    "semicolons and CRLF": table(separator=";", end="\r\n"),
    "old Mac line ends": table(end="\r"),
    "UTF-8 with a mark": table().encode("utf-8-sig"),
    "Unicode text": table(separator="\t").encode("utf-16"),
    "Windows": table().encode("cp1252"),
    "sep line": "sep=;\n" + table(separator=";"),
    "title and empty rows": "Labels, checked in May\n,\n\n" + table(end="\n,\n"),
    "no header": table(ROWS[1:]),
    "unknown header": table([("Datei", "Klasse"), *ROWS[1:]], ";"),
    "swapped": table([row[::-1] for row in ROWS]),
    "swapped without a header": table([row[::-1] for row in ROWS[1:]]),
    "more columns": table([("", str(at), *row, "x") for at, row in enumerate([(" File Name ", "CLASS"), *ROWS[1:]])]),
    "other order, repeats and extras": table([ROWS[0], *ROWS[:0:-1], ROWS[1], ("gone.png", "9")]),
    "decimals": table([ROWS[0], *((name, f"{label},00") for name, label in ROWS[1:])], ";"),
    "decimals without a header": table([(name, f"{label},0") for name, label in ROWS[1:]], ";"),
    "class names": table([ROWS[0], *zip(IMAGES, ["Tabby", "great_dane", " pug "], strict=True)]),
    "bare names": renamed("CAFÉ, AU LAIT.PNG", "0042.jpg", "'=1+1.png"),
    "stems that lost their zeros": renamed("café, au lait", "42", "=1+1"),
    "Windows paths": renamed(*(rf"C:\data\{name}".replace("/", "\\") for name in IMAGES)),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_the_same_labels(tmp_path, content):
    assert read(tmp_path, content) == [2, 0, 1]


@pytest.mark.parametrize(
    "content",
    [
        "2\n0\n1\n",
        "2.000e+00\n0.000e+00\n1.000e+00\n",
        "0,2\n2,1\n1,0\n",
        "label\n2\n0\n\n1",
        "My labels\n\nlabel\n2.0\n0.0\n1.0",
        "index,label\n2,1\n0,2\n1,0\n",
        ",label\n0,2\n1,0\n2,1\n",
    ],
)
def test_labels_for_the_rows_of_an_array(tmp_path, content):
    assert read(tmp_path, content, [f"x.npy[{row}]" for row in range(3)]) == [2, 0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table(ROWS[:3]), r"no row for dogs/=1\+1.png"),
        (table([*ROWS, ("dogs/0042.JPG", "1")]), "Lines 3 and 5"),
        (table([*ROWS[:3], ("dogs/=1+1.png", "")]), "Line 4 .* no label"),
        (table([*ROWS[:3], ("dogs/=1+1.png", "1.5")]), "line 4 .*'1.5'"),
        (table([*ROWS[:3], ("dogs/=1+1.png", "pugg")]), "such as 'pug'"),
        (table([(*ROWS[0], "target"), *((*row, "1") for row in ROWS[1:3]), (IMAGES[2], "?", "1")]), "line 4"),
        ("2\n0\n1\n", "one column"),
        ("", "not a table"),
        (b"PK\x03\x04\x14\0\0\0", "save it as CSV"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_a_thousands_separator_is_read_only_where_it_is_unambiguous():
    assert [ClassNames(1000).index("1,000"), ClassNames(2000).index("1.234"), ClassNames(2000).index("1 000")] == [
        1,
        1234,
        1000,
    ]
    with pytest.raises(InputError, match="1 or 1000"):
        ClassNames(2000).index("1,000")


def test_a_bare_name_that_two_images_share_labels_neither(tmp_path):
    with pytest.raises(InputError, match=r"no row for a/1\.png"):
        read(tmp_path, "image,label\n1.png,2\n", ["a/1.png", "b/1.png"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", ["°C µm ½\n€\n", "É,,,,\n…;2\n", "x\n" * 9000 + "é\n"], ids=["signs", "commas", "long"]
)
def test_text_that_is_no_prose_is_decoded_exactly(tmp_path, text, encoding):
    (tmp_path / "names.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "names.txt", "--classes") == text
