"""What the guard makes of a statement's text and values."""

import pytest
from psycopg.types.json import Jsonb

from django_dlock.db import guard, statements


@pytest.mark.parametrize(
    ("sql", "vendors"),
    [
        ("  update t set a = 1", "pms"),
        ("/* SELECT; */ -- it's\n INSERT INTO t VALUES (';');", "pms"),
        ("# why\nDELETE FROM t", "m"),
        ("REPLACE INTO t VALUES (1)", "ms"),
        ("WITH gone AS (DELETE FROM t RETURNING a) SELECT * FROM gone", "pms"),
        ("WITH a AS (SELECT 1) UPDATE t SET a = 1", "pms"),
        ("WITH a AS (SELECT replace(b, 'update', '') AS \"delete\") SELECT * FROM a", ""),
        ("(SELECT 1) UNION (SELECT 2)", ""),
        ("SELECT '; DELETE FROM t'", ""),
        ("SELECT 1; UPDATE t SET a = 1", "p"),
        ("BEGIN; UPDATE t SET a = 1; COMMIT", ""),
        ("CREATE FUNCTION f() RETURNS void AS $f$ SELECT 1; DELETE FROM t $f$ LANGUAGE sql", ""),
        ("DO $$ BEGIN DELETE FROM t; END $$", "p"),
        ("CALL p()", "p"),
        ("SET STATEMENT max_statement_time = 5 FOR INSERT INTO t VALUES (1)", "pms"),
        ("SET STATEMENT sql_mode = 'FOR UPDATE' FOR SELECT 1 FOR UPDATE", ""),
        ("SET @a = 1", ""),
        ("", ""),
    ],
)
def test_which_statements_get_a_transaction_of_their_own(sql, vendors):
    found = [
        name[0]
        for name, vendor in guard.VENDORS.items()
        if vendor.is_write(statements.verbs(sql, vendor.not_code))
    ]
    assert "".join(found) == vendors


@pytest.mark.parametrize(("size", "bulky"), [(100, False), (100_000, True)])
@pytest.mark.parametrize(
    "params",
    [
        lambda size: ["x" * size],
        lambda size: {"name": b"x" * size},
        lambda size: [1] * size,
        lambda size: [Jsonb({"rows": [{"values": [None] * size}]})],
    ],
)
def test_values_count_at_any_depth(params, size, bulky):
    assert statements.is_bulky("INSERT", params(size)) is bulky
