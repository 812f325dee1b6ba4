"""Text files as people and programs write them: each is read exactly, or refused."""

import pytest

from tests.cases import outside_data
from tests.tables.kit import assert_field, refusal, runs_of, study, with_field, with_runs

SPELLINGS = {
    "order and case": "Y , T\n1.45,0.5\n0.94,1\n,2\n",
    "semicolons": "t;y\r\n0,5;1,45\r\n1;0,94\r\n2;\r\n;\r\n",
    "old line ends": "t,y\r0.5,1.45\r1,0.94",
    "quoted commas": 't,y\n"0,5","1,45"\n1,"0,94"\n2,NA\n',
    "tabs": "t\ty\n5e-1\t1.45\n1\t9.4D-1\n2\t\n",
    "aligned by tabs": "t\t\ty\n0.5\t1.45\n1\t\t0.94\n",
    "spaces": "# t   y\n  0.5  1.45\n# moved the probe\n  1.0  0.94\n  2.0  nan\n",
    "spaces and units": "# t (s), y [mm d-1]\n0.5 1.45\n1 0.94\n",
    "a title of names": "# y against t for unknown k\nt y\n0.5 1.45\n1 0.94\n",
    "title": "Température, série 3\n\nt (s),y [g],note\n0.5,1.45,a\n\n1,0.94,\n2,,lost\n",
    "details": "Operator,Ann\nRate,1000\nt,12:30\nsep=,\nt,y\n0.5,1.45\n1,0.94\n",
    "long preamble": "# remark 12\n" * 400 + "t,y\n0.5,1.45\n1,0.94\n",
    "group names": "Setting,Result\nt,y\n0.5,1.45\n1,0.94\n",
    "units": "t,y\ns,g\n0.5,1.45\n1,0.94\n2,-\n",
    "units of dashes": "t,y\n-,-\n0.5,1.45\n1,0.94\n",
    "units with digits": "t,y\n1/s,m3\n0.5,1.45\n1,0.94\n",
    "a logger": '"TOA5","site"\n"t","y"\n"s","mV"\n"","Avg"\n0.5,1.45\n1,0.94\n2,"NAN"\n',
    "a rule": "t     y\n---  -----\n0.5  1.45\n1    0.94\n",
    "markdown": "```\n| t | y |\n|:--|--:|\n| 0.5 | 1.45 |\n| 1 | 0.94 |\n```\n",
    "write.table": '"t" "y"\n"1" 0.5 1.45\n"2" 1 0.94\n',
    "write.table with tabs": '"t"\t"y"\n"7"\t0.5\t1.45\n"3"\t1\t0.94\n',
    "bare row names": "t y\nA 0.5 1.45\nB 1 0.94\n",
    "a printed frame": "     t     y\n0  0.5  1.45\n1  1.0  0.94\n",
    "units after a slash": "t / s,y / g\n0.5,1.45\n1,0.94\n",
    "write.csv": '"","t","y"\n"1",0.5,1.45\n"2",1,0.94\n',
    "T beside t": "T (K),t (s),y\n300,0.5,1.45\n310,1,0.94\n",
    "T beside t with a unit": "T,t (s),y\n300,0.5,1.45\n310,1,0.94\n",
    "specimens": "specimen,t,y\nA1,0.5,1.45\n#2,1,0.94\n",
    "numbered specimens": "#,t,y\n#1,0.5,1.45\n#2,1,0.94\n",
    "a row commented out": "t,y\n0.5,1.45\n#0.7,9\n1,0.94\n",
    "a specimen commented out": "id,t,y\nA1,0.5,1.45\n# A2,0.7,9\nA3,1,0.94\n",
    "the header again": "t,y\ns,g\n0.5,1.45\nT,Y\ns,g\n1,0.94\n",
    "notes": "t,y\n0.5,1.45\n1,0.94\nExported on 3 May 2024\nOperator,Ann\n(2 rows)\n",
    "quotes in notes": 't,y,note\n0.5,1.45,6" pipe\n1,0.94,"big" sample\n',
    "a note of two lines": 't,y,note\n0.5,1.45,"wet,\ncold"\n1,0.94,average of 3\n',
    "minutes and places": "site,t,unit,y\nNW,0.5,min,1.45\nSE,1,min,0.94\n",
    "a kind of figure": "t,y,kind\n0.5,1.45,mean\n1,0.94,mean\n",
    "rows that end early": "t,y,y_sd,note\n0.5,1.45,0.1,wet\n1,0.94\n2\n",
    "trailing separators": "t,y,\n0.5,1.45,\n1,0.94,,\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings(tmp_path, encoding):
    own = with_field(tmp_path, SPELLINGS["title"].encode(encoding))
    assert_field(own, t=[0.5, 1], y=[1.45, 0.94])


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_of_a_table(tmp_path, text):
    assert_field(with_field(tmp_path, text), t=[0.5, 1], y=[1.45, 0.94])


@pytest.mark.parametrize(
    ("text", "options", "y"),
    [
        ("t,y\n1,−0.105\n", "", [-0.105]),
        ("t y\n1 0.4321-104\n2 -.5000+101\n", "", [0.4321e-104, -0.5e101]),
        ("t,y\n1,1.450\n2,2.125\n", "", [1.45, 2.125]),
        ("t\ty\n1\t1.450\n2\t2.125\n", "", [1.45, 2.125]),
        ("t\ty\n1\t98.512\n2\t100\n", "", [98.512, 100]),
        ("t;y\n1;98,512\n2;100\n", "", [98.512, 100]),
        ("t,y\n1,–0.5\n", "", [-0.5]),
        ("\ufefft,y\n1,2\n\ufefft,y\n2,3\n3,4\n", "", [2, 3, 4]),
        ("t y\n4 1 0.5\n9 2 0.25\n", "", [0.5, 0.25]),
        ("t,unit,y\n1,A,0.5\n2,C,0.25\n", "", [0.5, 0.25]),
        ("t;y\n1;1,450\n2;2,125\n", "", [1.45, 2.125]),
        ("t;y\n0.5;1.450\n2;2.125\n", "", [1.45, 2.125]),
        ("t;y\n1;1.450\n2;1.234,5\n", "", [1450, 1234.5]),
        ('t,y\n1,"1,450"\n2,"1,234.5"\n', "", [1450, 1234.5]),
        ("t;y\n1;1 450\n2;1'234.5\n", "", [1450, 1234.5]),
        ("t;y\n1;950\n2;1.450\n", 'decimal = ","', [950, 1450]),
        ("t;y\n1;950\n2;1.450\n", 'decimal = "."', [950, 1.45]),
    ],
)
def test_spellings_of_numbers(tmp_path, text, options, y):
    assert_field(with_field(tmp_path, text, options), y=y)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t,y\n1,0.9\n2,abc\n", "f.csv, row 3, column 'y'"),
        ("t,y\n,0.9\n", "row 2, column 't' has no value"),
        ("t,yy\n1,0.9\n", "did you mean 'yy'"),
        ("t in s,y in g\n1,0.9\n", "has no column 't'"),
        ("t,y,y\n1,0.9,0.8\n", "several columns"),
        ("t,y (m),y (ft)\n1,0.9,3\n", "several columns"),
        ("1,0.9\n2,0.5\n", "needs a row of column names"),
        ("\n \n", "is empty"),
        ("t,y\n1,inf\n", "not a number"),
        ("t,y\n1,1e999\n", "too large"),
        ("id,t,y\nA1,1,1e999\nA2,2,1e308\nA3,3,-1e308\nA4,1,1\nx,1,1\n", "row 2, column 'y'"),
        ("t,y\n1,1_0\n", "not a number"),
        ("t,y\n1,10-200\n", "not a number"),
        ("y,t\n#DIV/0!,1\n", "not a number"),
        # Decimal marks
        ("t,y\n1,0,9\n", "row 2 has 3 cells"),
        ("t,y\n1,0,9\n2,0,5\n3,0,2\n", "row 2 has 3 cells"),
        ("t,y,note\n1,0.9,\n2,0,5,\n", "row 3 has 4 cells"),
        ('t,y\n0.5,"1,450"\n', "decimals or thousands"),
        ("t;y;heat\n1;950;20,5\n2;1.450;21\n", "decimals or thousands"),
        ("t;y\n1;950\n2;1.450\n", "decimals or thousands"),
        ("t;y\n1;2.300\n2;1.450\n", "decimals or thousands"),
        ("t\ty\n1\t950\n2\t1.455\n", "decimals or thousands"),
        ("t\ty\n1\t1,450\n", "decimals or thousands"),
        ("t,unit,y\n1,min,0.5\n2,h,0.25\n", "in both 'h' and 'min'"),
        ("y_unit,t,y\nmg/L,1,0.5\nug/L,2,250\n", "in both 'mg/L' and 'ug/L'"),
        # Rows that hold numbers
        ("# t y\n1 0.5\n\n# t z\n2 7\n", "starts a second table"),
        ("t,y\n1,<LOD\n2,0.5\n", "row 2, column 'y'"),
        ("t,y\n<0.1,<0.01\n2,0.5\n", "row 2, column 't'"),
        ("t,y\n1 s,5 g\n2,0.5\n", "row 2, column 'y'"),
        ("t,y\n2,0.5\n,ca. 0.4\n", "row 3, column 'y'"),
        ("id,t,y\nA,2,0.5\nB;3;0.4\n", "row 3 has another separator"),
        ("t,y\n1,0.9\nt,y,y_sd\n2,0.5,0.1\n", "row 2 looks like data"),
        ("t,y\n1,0.9\nt,y,heat\n2,0.5,20\n", "row 2 looks like data"),
        ("t,y\n1,0.9\n\ny,t\n0.5,2\n", "row 4 starts a second table"),
        ("t,y\n1,0.9\n# y,t\n0.5,2\n", "row 3 starts a second table"),
        ("# t y\n1 0.9\n# y t\n0.5 2\n", "row 3 starts a second table"),
        ("# t,y,y_sd\ny,t,heat\n0.9,1,20\n", "row 2 starts a second table"),
        ("t,y (m)\n1,0.9\nt,y (mm)\n2,500\n", "row 3 starts a second table"),
        ("t,y\ns,m\n1,0.9\nt,y\ns,mm\n2,500\n", "row 5 changes the table's units"),
        ("t,y\n1,0.9\nModel predictions\n2,0.5\n", "row 3"),
        ("id,y,t\nA,0.9,1\nt,y,y_sd,id\n2,0.5,0.1,B\n", "row 2 looks like data"),
        ("T (K),time,y\n300,1,0.9\n", "has no column 't'"),
        ("1,0.9\nt,y\n2,0.5\n", "row 1 looks like data"),
        ("run,t,y\n1,1,0.9\n#2,2,0.5\n", "a label or mark a comment"),
        ("t,y,\n1,0.9,0.8\n", "Give every column a name"),
        ("t y\n1 0.9 0.1\n2 0.5 0.1\n3 0.2 0.1\n", "Give every column a name"),
        ("t,y,heat\n1,0.9,20\n2,21\n", "row 3 has 2 cells under 3 names"),
        ("t y note\n1 0.9 a\n2 0.5\n", "write NA in gaps"),
        ('t,y,note\n1,0.9,"\n2,0.5,\n', "row 2 has a quote"),
        ('t,y,note\n1,0.9,"\n2,0.5,"\n3,0.2,\n', "row 2 has a quote"),
        ('note,t,y\n,1,0.9\n"wet,2,0.5', "row 3 has a quote"),
        # Summaries
        ("t,y\n1,2\nTotal,2\n", "row 3 sums up"),
        ("id,t,y\nA,1,2\nAvg,1,2\n", "row 3 sums up"),
        ("id,t,y\nA,1,2\nStd. Dev.:,1,2\n", "row 3 sums up"),
        ("id,t,y\nA,1,2\nMean (n=3),1,2\nB,2,1\n", "row 3 sums up"),
        ("t,y,note\n1,2,\n1,2,average\n", "row 3 sums up"),
        ("id,t,y\nA1,1,2\nSD,0.1,0.2\n", "row 3 sums up"),
        ("id,t,y\nAl,1,2\nBo,2,4\nCy,4,3\nMax,4,4\n", "row 5 sums up"),
        ("id,t,y\nS1,1,2\nS2,2,4\nS3,4,3\nKeskiarvo,2.33,3\n", "row 5 sums up"),
        ("id,t,y\n1,1,2\n2,2,4\n3,4,3\n,2.33,3\n", "row 5 sums up"),
        # Errors of measurements
        ("t,y,y_sd\n1,0.9,0.1\n2,0.5,0\n", "row 3, column 'y_sd' must be positive"),
        ("t,y (m),y_sd (mm)\n1,0.9,10\n", "in the unit of 'y'"),
        ("t,y,y_sd (%)\n1,0.9,10\n", "in the unit of 'y'"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, text, message):
    assert message in refusal(with_field(tmp_path, text))


@pytest.mark.parametrize("first", ["~0.01", "n.d.", "5 mg", "0.5*"])
def test_a_first_row_of_values_is_not_taken_for_units(tmp_path, first):
    assert "row 2" in refusal(with_field(tmp_path, f"id,y\nA,{first}\nB,0.5\n", controls=""))


def test_bare_row_numbers_are_told_from_a_control_by_its_range(tmp_path):
    text = "t\ty\n" + "".join(f"{row + 1}\t{row / 4}\t{row}.5\n" for row in range(12))
    assert_field(with_field(tmp_path, text), t=[row / 4 for row in range(12)])


def test_the_account_names_every_row_that_is_left_out(tmp_path):
    own = with_field(tmp_path, "Trial\nT,y,heat\ns,g,K\n1,0.9,3\n#2,7,3\n\n3,,3\n4,0.1,3\nEnd\n")
    own.check_tables()
    (figures,) = (reading.figures for reading in own.readings)
    assert (figures["file"], figures["rows_used"], figures["rows_left_out"]) == ("f.csv", 2, 5)
    assert sorted(row for part in figures["left_out"] for row in part["rows"]) == [1, 3, 5, 7, 9]
    for text in (
        "2 row(s) used, 5 left out",
        "row 7: nothing measured",
        "'T' as t",
        "not read: 'heat'",
    ):
        assert text in own.readings[0].sentence


def test_seven_thousand_columns(tmp_path):
    names, values = [f"y{i}" for i in range(7000)], [i / 7 for i in range(7000)]
    head, row = ",".join(names), ",".join(map(repr, values))
    files = {"f.csv": f"{head}\n{row}\n", "r.csv": f"k,{head}\n1,{row}\n"}
    own = study(
        tmp_path, files, controls="", simulator="", runs='files = "r.csv"', field='file = "f.csv"'
    )
    assert runs_of(own) == [[1, *values]] and own.field["y6999"] == values[-1]


def test_tables_past_a_limit_are_refused(tmp_path):
    assert "limit of 200,000" in refusal(with_field(tmp_path, "t,y\n" + "1,1\n" * 200_001))
    runs = "t,k,y\n" + "1,1,1\n" * 6000
    assert "12,000 runs are above the limit" in refusal(with_runs(tmp_path, runs, runs))
    wide = "t,y" + ",note" * 5000 + "\n" + "1,1\n" * 5000
    assert "more cells than the limit" in refusal(with_field(tmp_path, wide))


@pytest.mark.parametrize(
    ("file", "control", "output", "count", "last"),
    [
        ("spotweld/spotweldfield.csv", "load", "diameter", 120, 5.3),
        ("hymod_record/hymod_input.csv", "rainfall", "discharge", 1461, 0),
        ("openturns_small/us_population.csv", "year", "millions", 22, 2000),
        ("oude_korendijk/piezometer_h30.txt", "time", "head", 34, 830),
    ],
)
def test_real_files(tmp_path, file, control, output, count, last):
    sections = {"controls": f"{control} = [0, 2000]", "simulator": f'outputs = ["{output}"]'}
    field = study(tmp_path, field=f'file = "{outside_data(file)}"', **sections).field
    assert (len(field[output]), field[control][-1]) == (count, last)
