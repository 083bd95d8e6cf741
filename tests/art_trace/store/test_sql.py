from datetime import UTC, datetime

import duckdb
import pytest

from art_trace.store import StoreError
from tests.art_trace.store.support import assistant, column, exchange, fold, run, save, user


@pytest.fixture
def filled(store):
    save(store, "t", exchange("q", "a"), input={"q": 1}, output="text", started_at=86400.5)
    fold(store)
    return store


def test_json_comes_back_parsed_and_times_in_utc(filled):
    started = datetime(1970, 1, 2, 0, 0, 0, 500_000, UTC)
    assert column(filled, "SELECT input, output, started_at, ended_at FROM trajectories") == [
        *({"q": 1}, "text", started, None)
    ]
    nested = "SELECT list({'input': input, 'at': started_at}), map {'k': any_value(output)}"
    assert column(filled, f"{nested} FROM trajectories") == [
        [{"input": {"q": 1}, "at": started}],
        {"k": "text"},
    ]


def test_parameters_and_repeated_names(filled):
    assert filled.sql("SELECT ? AS a, 2 AS a, 3 AS a_1", [1]) == [{"a": 1, "a_2": 2, "a_1": 3}]
    assert (
        column(filled, "SELECT id, now() > started_at FROM calls WHERE id = $id", {"id": ""}) == []
    )
    assert column(filled, "SELECT id FROM trajectories WHERE started_at < ?", [datetime.now(UTC)])


def test_nothing_beyond_duckdb_is_needed_not_even_time_zones(filled):
    code = """
        import zoneinfo
        zoneinfo.reset_tzpath([])
        sys.modules.update(dict.fromkeys(["numpy", "pandas", "pyarrow", "pytz", "tzdata"]))
        store.set_reward("t", 1)
        print(store.trajectories()[0].reward, store.sql("SELECT now() AS at")[0]["at"].tzinfo)
    """
    assert run(filled, code) == "1.0 UTC\n"


@pytest.mark.parametrize("query", ["SHOW TABLES", "DESCRIBE calls", "EXPLAIN ANALYZE FROM calls"])
def test_other_ways_to_read(filled, query):
    assert filled.sql(query)


def test_a_query_changes_nothing_and_reaches_nothing(filled, tmp_path):
    database, outside = filled.path / "store.duckdb", tmp_path / "outside.csv"
    outside.write_text("a\n1\n")
    before = database.read_bytes()
    for query in [
        "DELETE FROM internal.calls",
        "SELECT 1; DROP VIEW calls",
        f"COPY (SELECT 1) TO '{database}' (FORMAT csv, USE_TMP_FILE false)",
        f"EXPLAIN ANALYZE COPY (SELECT 1) TO '{database}' (FORMAT csv, USE_TMP_FILE false)",
        f"/* x */ EXPLAIN ANALYZE COPY (SELECT 1) TO '{database}' (FORMAT csv)",
        f"ATTACH '{tmp_path}/new.duckdb'",
        f"INSTALL '{tmp_path}/some.duckdb_extension'",
        f"FROM read_csv('{outside}')",
        f"FROM enable_logging(storage := 'file', storage_path := '{tmp_path}/log')",
        "SET enable_external_access = true",
    ]:
        with pytest.raises(StoreError, match=r"must only read|one SQL statement|disabled|locked"):
            filled.sql(query)
    assert database.read_bytes() == before
    assert {file.name for file in tmp_path.iterdir()} == {"store", "outside.csv"}
    for setting in ("autoinstall_known_extensions", "autoload_known_extensions"):
        assert column(filled, "SELECT current_setting(?)", [setting]) == [False]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELEC 1", "syntax error"),
        ("FROM trajectory", "The views are trajectories, calls"),
        ("SELECT 'x'::INT", "Could not convert"),
        ("SELECT '\ud800'", "not valid Unicode"),
        ("SELECT (repeat('[', 99999) || repeat(']', 99999))::JSON", "nested too deeply"),
        ("", "one SQL statement"),
    ],
)
def test_a_bad_query_gets_one_line(store, query, message):
    with pytest.raises(StoreError, match=message) as raised:
        store.sql(query)
    assert "\n" not in str(raised.value)


def test_the_views_work_in_a_plain_shell_under_any_name(filled):
    with duckdb.connect() as db:
        db.execute(f"ATTACH '{filled.path}/store.duckdb' AS other (READ_ONLY)")
        views = ["trajectories", "calls", "trajectory_groups", "rewards", "verdicts", "steps"]
        assert [len(db.sql(f"FROM other.{view}").fetchall()) for view in views] == [
            1,
            1,
            1,
            0,
            0,
            0,
        ]
        texts = "SELECT messages ->> '$[0].content', reply ->> 'content' FROM other.calls"
        assert db.sql(texts).fetchall() == [("q", "a")]
    assert column(filled, "SELECT messages, reply FROM calls") == [[user("q")], assistant("a")]


def test_a_query_reads_content_only_if_it_selects_some(filled):
    def plan(query):
        return column(filled, f"EXPLAIN {query}")[1]

    assert "body" in plan("SELECT reply FROM calls")
    assert "body" not in plan("SELECT model, count(*) FROM calls GROUP BY ALL")
