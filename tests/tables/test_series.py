"""Dates, and the tables of series that simulators write."""

from datetime import date, datetime, timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcalib.loop.series import Axis, SeriesTable
from jaxcalib.tables.dates import read_dates
from jaxcalib.tables.series import SeriesSource, read_series

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
FORMATS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d-%b-%Y"),
    *("%b %d, %Y", "%d %B %Y", "%b-%d-%Y", "%d%b%Y"),
]


def days(moment):
    return (moment - datetime(1970, 1, 1)) / timedelta(days=1)


def read(folder, text, axis="time", **options):
    (path := folder / "out.txt").write_text(text, newline="")
    return read_series(path, "out.txt", SeriesSource("out.txt", axis, **options))


@seeded
@given(
    st.lists(st.datetimes(datetime(1970, 1, 1), datetime(2060, 1, 1)), max_size=5),
    st.sampled_from(FORMATS),
    st.sampled_from(["T%H:%M:%S", " %H:%M:%S", " %I:%M:%S %p"]),
)
def test_dates_come_back_as_they_were_written(moments, day, clock):
    moments = [each.replace(microsecond=0) for each in [*moments, datetime(2020, 1, 31)]]
    axis = read_dates([each.strftime(day + clock) for each in moments])
    np.testing.assert_allclose(axis.values, list(map(days, moments)), rtol=0, atol=1e-9)


def test_the_column_settles_the_order_of_day_and_month_or_nothing_does():
    february, january = days(datetime(2020, 2, 1)), days(datetime(2020, 1, 2))
    assert read_dates(["01/02/2020", "13/02/2020"]).values[0] == february
    assert read_dates(["01/02/2020", "01/13/2020"]).values[0] == january
    assert read_dates(["01/02/2020"], "mdy").values[0] == january
    for cells, message in [
        (["01/01/2020", "01/02/2020"], "'01/02/2020' may have its day or its month first"),
        (["13/01/2020", "01/13/2020"], "no date in the order"),
        (["2021-02-29"], "no date"),
        (["13-01-20"], "date_order"),
        (["2020-01-01 12:00+01:00", "2020-01-02 12:00"], "no time zone"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_dates(cells)


def test_time_zones_become_utc():
    axis = read_dates(["2020-03-29T01:30+01:00", "2020-03-29T03:30+02:00", "2020-03-29T02:30Z"])
    np.testing.assert_allclose(np.diff(axis.values) * 24, 1, rtol=1e-9)
    assert axis.kind == "zoned dates"


@pytest.mark.parametrize("rows", [5, 500], ids=["short", "long"])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("time,a,b", "{t},{a},{b}"),
        ("A model\r\n\r\nTIME;a;b", "{t};{a};{b}"),
        ("# time a b", "  {t}\t {a}  {b}"),
        (" time a time b", " {t} {a} {t} {b}"),
        (",time,a,b", "{i},{t},{a},{b}"),
        ("a,b,time,note", "{a},{b},{t},ok"),
    ],
)
def test_a_table_gives_the_same_series_in_any_layout(tmp_path, header, row, rows):
    t, a, b = np.arange(rows) / 8, *np.random.default_rng(0).normal(size=(2, rows))
    lines = [row.format(i=i, t=t[i], a=a[i], b=b[i]) for i in range(rows)]
    table = read(tmp_path, "\r\n".join([header, *lines, ""]))
    assert table.names == ["a", "b"]
    np.testing.assert_array_equal([table.axis.values, *table.values], [t, a, b])


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("date q", "{:%Y-%m-%d %H:%M} {}"),
        ("Date Time q", "{:%m/%d/%Y %H:%M:%S} {}"),
        ("date,time,q", "{:%d.%m.%Y,%H:%M},{}"),
    ],
)
def test_a_date_goes_with_its_time_of_day(tmp_path, header, row):
    moments = [datetime(2020, 1, 12) + timedelta(hours=7 * step) for step in range(300)]
    text = "\n".join([header, *(row.format(each, i) for i, each in enumerate(moments))])
    table = read(tmp_path, text, "date")
    np.testing.assert_allclose(table.axis.values, list(map(days, moments)), rtol=0, atol=1e-9)
    assert table.names == ["q"] and table.values[0, -1] == 299


def test_a_long_table_of_dates_without_dashes_holds_dates(tmp_path):
    rows = (f"{date(2020, 1, 1) + timedelta(step):%Y%m%d},{step}\n" for step in range(400))
    assert set(np.diff(read(tmp_path, "time,q\n" + "".join(rows)).axis.values)) == {1}


def test_what_comes_late_in_a_long_table_is_seen(tmp_path):
    start = "time,a\n" + "".join(f"{step},1.5\n" for step in range(400))
    values = read(tmp_path, start + "400,*****\n401,0.25-101\n402,2D0\n").values[0, -3:]
    np.testing.assert_array_equal(values, [np.nan, 0.25e-101, 2])
    for end, message in [
        ("0,2\n1,2\n", "going back from 399 to 0"),
        ("400,5 mm\n", "row 402.*not a number"),
        ("time,b\n400,1\n", "row 402"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(tmp_path, start + end)


def test_a_table_with_a_row_for_each_probe_is_refused(tmp_path):
    with pytest.raises(ValueError, match="several rows for each 'time'"):
        read(tmp_path, "time,probe,v\n0,a,1\n0,b,2\n1,a,3\n1,b,4\n")


def test_interpolation_never_leaves_the_run_or_crosses_a_gap(tmp_path):
    table = read(tmp_path, "depth,a\n4,8\n3,NaN\n2,4\n0,0\n", "depth")
    found = table.at("a", np.array([-0.01, 0.5, 2, 2.5, 4 + 1e-9, 4.01]))
    np.testing.assert_array_equal(found, [np.nan, 1, 4, np.nan, 8, np.nan])


@seeded
@given(st.lists(st.tuples(st.floats(), st.floats(), st.floats()), min_size=1, max_size=20))
def test_stored_series_lose_no_bit(rows):
    steps, *values = np.array(rows).T
    table = SeriesTable("t", Axis(steps), ["a", "b"], np.array(values))
    back = SeriesTable.unpacked("t", "numbers", ["a", "b"], table.packed())
    assert back.values.tobytes() == table.values.tobytes()
    assert back.axis.values.tobytes() == steps.tobytes()
