import csv
import json

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from voxbook import InputError, load_points, save_points
from voxbook.base.tables import read_text

TRANSFORM = sitk.Euler3DTransform((5, 6, 7), 0.1, 0.2, 0.3, (10, -20, 30))
LPS = np.array([[1.5, -20.25, 3], [-1040, 5.125, 6]])
MOVED = np.array([TRANSFORM.TransformPoint(point) for point in LPS])
TO_RAS = [-1, -1, 1]
PLAIN_TABLE = "label,l,p,s\nnöse,1.5,-20.25,3\near,-1040,5.125,6\n"


@pytest.fixture
def move_points(command, tmp_path):
    sitk.WriteTransform(TRANSFORM, tmp_path / "t.tfm")

    def move_points(name, text, output, *options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        status = command("points", tmp_path / "t.tfm", tmp_path / name, "-o", tmp_path / output, *options)
        return (tmp_path / output).read_text(encoding="utf-8") if status == 0 else None

    return move_points


def parse_columns(text, columns):
    return np.array([[float(row[name]) for name in columns] for row in csv.DictReader(text.splitlines())])


def test_points_match_simpleitk_in_both_directions(move_points, capsys):
    forward = move_points("a.csv", PLAIN_TABLE, "b.csv", "--from", "fixed")
    np.testing.assert_allclose(parse_columns(forward, "lps"), MOVED, atol=1e-6)
    np.testing.assert_allclose(
        parse_columns(move_points("b.csv", forward, "c.csv", "--from", "moving"), "lps"), LPS, atol=1e-5
    )
    assert "largest residual" in capsys.readouterr().err


def test_frame_must_be_explicit(move_points, capsys):
    table = "x,y,z,note\n-1.5,20.25,3,=1+1\n1040,-5.125,6,-7\n"
    assert move_points("a.csv", table, "b.csv", "--from", "fixed") is None
    assert "--frame ras" in capsys.readouterr().err
    moved = move_points("a.csv", table, "b.csv", "--from", "fixed", "--frame", "RAS")
    np.testing.assert_allclose(parse_columns(moved, "xyz"), MOVED * TO_RAS, atol=1e-6)
    assert [row["note"] for row in csv.DictReader(moved.splitlines())] == ["'=1+1", "-7"]
    assert move_points("a.csv", PLAIN_TABLE, "c.csv", "--from", "fixed", "--frame", "ras") is None
    assert move_points("a.csv", PLAIN_TABLE, "a.csv", "--from", "fixed") is None


def test_2d_transform_refuses_3d_points(tmp_path):
    (tmp_path / "a.csv").write_text(PLAIN_TABLE, encoding="utf-8")
    with pytest.raises(InputError, match="the transform is 2D"):
        load_points(tmp_path / "a.csv").moved(np.eye(3))


def test_slicer_json_keeps_frame_and_other_fields(move_points):
    points = [{"label": "a", "position": (LPS[0] * TO_RAS).tolist(), "locked": True}, {"positionStatus": "undefined"}]
    markup = {"type": "Curve", "coordinateSystem": "RAS", "controlPoints": points, "display": {"opacity": 0.5}}
    (moved,) = json.loads(
        move_points("a.mrk.json", json.dumps({"markups": [markup]}), "b.mrk.json", "--from", "fixed")
    )["markups"]
    points[0]["position"] = pytest.approx(MOVED[0] * TO_RAS, abs=1e-6)
    assert moved == markup


@pytest.mark.parametrize("system", ["RAS", "0"])
@pytest.mark.parametrize("output", ["b.fcsv", "b.csv", "b.mrk.json"])
def test_fcsv_converts_to_each_format(move_points, tmp_path, system, output):
    text = f"# Markups fiducial file version = 4.10\n# CoordinateSystem = {system}\n"
    text += "# columns = id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID\n"
    text += "n0,-1.5,20.25,3,0,0,0,1,1,1,0,nose,,,2,0\nn1,1040,-5.125,6,0,0,0,1,1,1,0,ear,,,2,0\n"
    move_points("a.fcsv", text, output, "--from", "fixed")
    moved = load_points(tmp_path / output)
    np.testing.assert_allclose(moved.positions, MOVED, atol=1e-6)
    assert (moved.labels, moved.frame) == (["nose", "ear"], "ras")


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_TABLE.replace(",", ";").replace(".", ",").encode("utf-8-sig"),
        PLAIN_TABLE.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        PLAIN_TABLE.encode("cp1252"),
        PLAIN_TABLE.replace(",", "  ").replace("\n", "\r").encode(),
        ("Landmarks in l p s order\n\n" + PLAIN_TABLE.replace("\n", ",,\n,,,\n")).encode(),
        PLAIN_TABLE.replace("label,l,p,s", 'sep=,\n" Label ", L (mm), P [mm], S_mm').replace("-", "−").encode(),
        ("# l, p, s, in mm\n" + PLAIN_TABLE + "# eye,1,2,3\n").replace("ear", '"ear" ').encode(),
    ],
)
def test_table_dialects_give_same_points(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content)
    points = load_points(tmp_path / "a.csv")
    assert (points.positions.tolist(), points.labels) == (LPS.tolist(), ["nöse", "ear"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("l;p;s\n1,234;5;6\n", "line 2: 1,234 could mean"),
        ("l;p;s\n1.234;5,5;6\n", "line 2: 1.234 could mean"),
        ("l,p,s\n1,5,2,5,3,5\n", "line 2: it has more cells"),
        ("l,p,s\n\n1,,3\n", "line 3: p is ''"),
        ("l,p,s\nnan,2,3\n", "l is 'nan'"),
        ("l\tp\ts\n1,234\t2,345\t3,456\n", "line 2: 1,234 could mean"),
        ("l,p,s\nn/a,n/a,n/a\n", "no placed points"),
        ("index\n1\n1 2 3\n", "voxel indices"),
        ("point\n2\n1 2 3\n", "declares 2 points"),
        ("index,axis-0,axis-1\n0,1,2\n", "napari's array indices"),
        ("l,p,s,s\n1,2,3,4\n", "more than one column"),
        ("label,l,p,s\na,1,2,3\nTotal,1,2,3\n", "line 3: 'Total'"),
        ('l,p,s,label\n1,2,3,"a\n4,5,6,b\n', "line 2: a quotation mark"),
        ("label,l,p,s,note\n#1,1,2,3\n", "line 2: to skip it"),
        ("1,2,3\n", "no header"),
        ("l,p,s\n", "no rows"),
        ("# CoordinateSystem = 2\nx,y,z\n1,2,3\n", "coordinate system 2"),
        ("# CoordinateSystem = RAS\nl,p,s\n1,2,3\n", "its CoordinateSystem is RAS"),
    ],
)
def test_ambiguous_table_is_refused_by_line(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        load_points(tmp_path / "a.csv")


@given(st.text(st.characters(exclude_categories=["Cs"])), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unicode_text_is_read_exactly(tmp_path_factory, text, encoding):
    path = tmp_path_factory.mktemp("text") / "a.csv"
    path.write_bytes(f"id\n{text}".encode(encoding))
    assert read_text(path) == f"id\n{text}"


@given(st.lists(st.text("#=+-@'`a1, \"é", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4))
def test_labels_survive_a_table_round_trip_and_are_never_formulas(tmp_path_factory, labels):
    directory = tmp_path_factory.mktemp("labels")
    points = [{"label": label, "position": [1, 2, 3]} for label in labels]
    (directory / "a.json").write_text(json.dumps({"markups": [{"controlPoints": points}]}))
    for source, output in ("a.json", "b.csv"), ("b.csv", "c.tsv"), ("c.tsv", "d.csv"):
        save_points(load_points(directory / source), directory / output)
    assert load_points(directory / "d.csv").labels == labels
    cells = [row["label"] for row in csv.DictReader((directory / "d.csv").read_text(encoding="utf-8").splitlines())]
    assert not any(cell.startswith(("=", "@", "+a", "-a")) for cell in cells)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("label;x;y;z\na;12,345;23,456;-3,120\n", [[12.345, 23.456, -3.12]]),
        ("point\n2\n1 2 3\n4.5 5 6\n", [[1, 2, 3], [4.5, 5, 6]]),
        (
            "Point\t0\t; InputPoint = [ 1.0 2.0 ]\t; OutputPoint = [ 3.5 4.0 ]\t; Deformation = [ 2.5 2.0 ]\n",
            [[3.5, 4]],
        ),
        ("index,axis-0,axis-1,axis-2\n0,3,2,1\n", [[1, 2, 3]]),
        ("index,axis-0,axis-1\n0,2,1\n", [[1, 2]]),
    ],
)
def test_decimal_commas_and_elastix_and_napari_points_are_read(tmp_path, text, expected):
    (tmp_path / "a.txt").write_text(text)
    save_points(points := load_points(tmp_path / "a.txt", "lps"), tmp_path / "b.txt")
    assert points.positions.tolist() == load_points(tmp_path / "b.txt").positions.tolist() == expected


@pytest.mark.parametrize("output", ["b.csv", "b.fcsv", "b.mrk.json"])
@pytest.mark.parametrize(
    "text",
    [
        "label,l,p,s,defined\nF-1,1.5,-20.25,3,1\nF-2,0,0,0,0\n",
        "name\tl\tp\ts\nF-1\t1.5\t-20.25\t3\nF-2\tn/a\tn/a\tn/a\n",
        "# CoordinateSystem = LPS\n# columns = id,x,y,z,label\n1,1.5,-20.25,3,F-1,2,0\n2,0,0,0,F-2,0,0\n",
        "# CoordinateSystem = LPS\n# columns = label,x,y,z,sel,vis\nF-1,1.5,-20.25,3,1,1\nF-2,0,0,0,1,1,0,0\n",
    ],
)
def test_unplaced_point_stays_unplaced_and_labels_are_kept(move_points, tmp_path, text, output):
    assert "F-2" in move_points("a.csv", text, output, "--from", "fixed")
    actual = load_points(tmp_path / output)
    assert actual.labels == ["F-1"]
    np.testing.assert_allclose(actual.positions, MOVED[:1], atol=1e-6)


def test_points_outside_the_spline_domain_are_counted(move_points, tmp_path, capsys):
    sitk.WriteTransform(sitk.BSplineTransformInitializer(sitk.Image(9, 9, 9, sitk.sitkUInt8)), tmp_path / "t.tfm")
    assert move_points("a.csv", "l,p,s\n1,2,3\n900,900,900\n90,2,3\n", "b.csv", "--from", "fixed")
    assert "2 of 3 points lie outside" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("# CoordinateSystem = LPS\n# columns = label,x,y,z,sel,vis\n#1,1,2,3,1,1\n", ["#1"]),
        ('label,l,p,s\n"x"" ,y" ,1,2,3\n# a "comment\n"a\n# b",1,2,3\n', ['x" ,y', "a\n# b"]),
    ],
)
def test_labels_are_read_verbatim(tmp_path, text, labels):
    (tmp_path / "a.fcsv").write_text(text, newline="")
    save_points(load_points(tmp_path / "a.fcsv"), tmp_path / "b.fcsv")
    assert load_points(tmp_path / "b.fcsv").labels == labels


def test_unit_column_must_be_millimetres(tmp_path):
    (tmp_path / "a.csv").write_text("l,p,s,unit\n1,2,3,mm\n1,2,3,um\n")
    with pytest.raises(InputError, match="line 3: the unit is 'um'"):
        load_points(tmp_path / "a.csv")
