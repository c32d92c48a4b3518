"""The guard, with what it lets through run on the real servers."""

import pytest

from benchmarks.sql import measure
from reach_workers.connectors.sql.database import QueryRefused
from reach_workers.connectors.sql.guard import check
from reach_workers.sandbox.runtime import Failed
from tests.sql.databases import DIALECTS, PHONE
from tests.support.programs import shared_data

M = "[masked]"


@pytest.fixture(scope="module")
def schemas(companies):
    return {dialect: company.schema() for dialect, company in companies.items()}


@pytest.fixture
def ask(companies, schemas):
    return lambda dialect, query: companies[dialect].unguarded(check(query, schemas[dialect], 101).statement)


def cases(everywhere=(), **by_dialect):
    rows = [(dialect, case) for dialect in DIALECTS for case in (*everywhere, *by_dialect.get(dialect, ()))]
    return [(dialect, *case) if isinstance(case, tuple) else (dialect, case) for dialect, case in rows]


ORDINARY = cases(
    [
        "select count(*) from employees;",
        "\ufeff-- who?\r\nSELECT name /* ; */ FROM employees WHERE name <> 'a;--''b' ORDER BY 1 -- end",
        "SELECT t.name, count(*) n FROM employees JOIN teams t ON t.id = team_id GROUP BY t.name ORDER BY n",
        "SELECT phone FROM teams WHERE phone > '1' AND id IN (SELECT team_id FROM employees) ORDER BY phone",
        "SELECT upper(t.phone) FROM (employees e JOIN teams t ON t.id = e.team_id) ORDER BY t.phone",
        "SELECT name FROM teams t WHERE EXISTS (SELECT * FROM employees e WHERE team_id = t.id) ORDER BY id",
        "SELECT name, rank() OVER (PARTITION BY team_id ORDER BY id DESC) FROM employees ORDER BY id",
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 4) SELECT r.n FROM r",
        "WITH salaries AS (SELECT id FROM teams), b AS (SELECT id FROM salaries) SELECT max(id) FROM b",
        "WITH employees AS (SELECT 'x' AS phone) SELECT upper(phone) FROM employees",
        "SELECT id FROM teams UNION SELECT id FROM employees EXCEPT SELECT 2 ORDER BY 1",
        "SELECT n FROM numbers ORDER BY n DESC LIMIT 3 OFFSET 2",
        "SELECT CASE WHEN (id > 1) THEN (7 / 2) ELSE CAST(id AS decimal(5, 0)) END FROM teams WHERE id = 0",
        "SELECT employees.name FROM employees JOIN teams USING (id) WHERE teams.name LIKE '研%'",
        "SELECT name AS teams FROM teams ORDER BY teams",
        "SELECT id, coalesce(nullif(name, 'Ada'), 'none') FROM employees WHERE id BETWEEN 1 AND 2",
    ],
    postgres=[
        "SELECT $$it's; -- $$, $a$ $$ $a$, E'a\\'b', 'c\\', U.id FROM TEAMS U",
        'SELECT public.employees.name FROM public."employees"',
        "SELECT extract(year FROM date '2024-05-01' + interval '1 day')::int",
        "SELECT to_char(date '2024-05-01', 'FMMon')",
        "SELECT string_agg(name, ',' ORDER BY id) FILTER (WHERE id = ANY (ARRAY[1, 2])) FROM employees",
        "SELECT DISTINCT ON (team_id) name FROM employees ORDER BY team_id, id FETCH FIRST 2 ROWS ONLY",
        "SELECT x.count FROM teams t, LATERAL (SELECT count(*) FROM employees WHERE team_id = t.id) x",
        """SELECT '{"a": [1]}'::jsonb #>> '{a,0}', '{"a": 1}'::jsonb ? 'a', v.a FROM (VALUES (1)) v(a)""",
        "(SELECT id FROM teams ORDER BY id LIMIT 1)",
        "SELECT a, a.a, g, g.g FROM unnest(ARRAY['x']) a, generate_series(1, 2) g",
        "SELECT unnest, generate_series FROM unnest(ARRAY['x']), generate_series(1, 2)",
        "SELECT u.x, u.n FROM employees, unnest(string_to_array(name, 'd')) WITH ORDINALITY u(x, n)",
        "SELECT v.y, h FROM teams t, LATERAL unnest(ARRAY[t.id]) v(y), LATERAL generate_series(1, y) h",
        "SELECT e, e.value, e ->> 'a' FROM jsonb_array_elements('[{\"a\": 1}]') e",
        "SELECT key, e.value FROM teams LEFT JOIN LATERAL json_each(json_build_object(1, id)) e ON true",
        "SELECT r.a FROM jsonb_to_recordset('[{\"a\": 1}]') AS r(a int)",
        "SELECT k.a, k.b FROM jsonb_array_elements('[7]') WITH ORDINALITY k(a, b)",
        "SELECT d::date FROM generate_series(date '2024-05-01', date '2024-05-03', interval '1 day') d",
        "EXPLAIN (FORMAT JSON, COSTS off) SELECT id FROM teams",
        "SELECT count(e.*) FROM teams t LEFT JOIN employees e ON e.id = t.id + 2",
        "SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY n), substring('abc' FROM 2 FOR 1) FROM numbers",
    ],
    mysql=[
        "SELECT 'a\\'; -- ', \"b\\\"\", 1--1, '100%' FROM dual # ; DROP",
        "SELECT group_concat(`name` ORDER BY id SEPARATOR '|'), if(1, 2, 3) FROM `employees`",
        "SELECT datediff(date_add('2024-05-01', INTERVAL 2 DAY), '2024-05-01')",
        "SELECT date_format('2024-05-01', '%b')",
        "SELECT n FROM numbers ORDER BY n LIMIT 2, 3",
        "SELECT quote(name), insert(name, 1, 1, 'x'), bin(id) FROM teams",
        "SELECT j.a FROM teams, JSON_TABLE(json_array(id), '$[*]' COLUMNS (a int PATH '$')) j",
        "EXPLAIN SELECT id FROM teams",
    ],
    sqlite=[
        'SELECT "value", json_each.key FROM employees, json_each(json_array(name))',
        "SELECT t.id, j.fullkey FROM teams t JOIN json_tree(json_array(t.name)) j ON j.atom IS NOT NULL",
        'SELECT [name], `id` FROM main.EMPLOYEES WHERE name = "Ada" OR "name" IN ("Bo")',
        "SELECT rowid, strftime('%Y', '2024-05-01'), 'a\\' FROM teams",
        "WITH r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 3) SELECT n FROM r",
    ],
)


@pytest.mark.parametrize(("dialect", "query"), ORDINARY)
def test_a_query_gives_the_same_rows_as_without_the_guard(companies, ask, dialect, query):
    assert ask(dialect, query).rows == companies[dialect].unguarded(query.lstrip("\ufeff")).rows


NOT_A_READ = cases(
    [
        ("DELETE FROM teams", "Only one read-only SELECT"),
        ("EXPLAIN ANALYZE SELECT 1", "without ANALYZE"),
        ("EXPLAIN DELETE FROM teams", "Only one read-only SELECT"),
        ("EXPLAIN", "Only one read-only SELECT"),
        ("", "Only one read-only SELECT"),
        ("WITH d AS (DELETE FROM teams RETURNING id) SELECT id FROM d", "no writes"),
        ("WITH d AS (SELECT 1) UPDATE teams SET name = 'x'", "no writes"),
        ("SELECT 1 -- note\n; DELETE FROM teams", "several statements"),
        ("/* note */ SELECT 1; /* */ SELECT 2", "several statements"),
        ("SELECT id INTO copy FROM teams", "no INTO"),
        ("SELECT id FROM teams FOR UPDATE", "FOR UPDATE"),
        ("SELECT id FROM (SELECT id FROM teams FOR SHARE) t", "FOR UPDATE"),
        ("SELECT 'open FROM teams", "not closed"),
        ("SELECT id FROM teams WHERE", "not valid"),
        ("SELECT id FROM teams WHERE id = :id", "literals"),
        ("SELECT 1.e(2)", "not allowed"),
        ("SELECT 1\x00", "null character"),
        ("SELECT " + "(" * 5000 + "1" + ")" * 5000, "nested too deeply"),
        ("SELECT lenght(name) FROM teams", "Similar ones that are: length"),
        ("SELECT main.lower(name) FROM teams", "dot|plain name"),
    ],
    postgres=[
        ("SELECT nextval('s')", "nextval"),
        ("SELECT pg_sleep /**/ (9)", "pg_sleep"),
        ('SELECT "pg_sleep"(9)', "plain name"),
        ("SELECT set_config('statement_timeout', '0', true)", "set_config"),
        ("SELECT query_to_xml('select amount from salaries', true, true, '')", "query_to_xml"),
        ("SELECT (9).pg_sleep", "dot"),
        ("SELECT g.pg_sleep FROM generate_series(1, 2) g", "has no column"),
        ("SELECT pg_sleep.pg_sleep FROM unnest(ARRAY[9]) pg_sleep(a)", "has no column"),
        ("SELECT f.f FROM jsonb_array_elements_text('[1]') f", "has no column"),
        ("SELECT t.some_function FROM teams t", "has no column"),
        ('SELECT t.f FROM (SELECT 1 AS f) "T", teams t', "has no column"),
        ("SELECT 'salaries'::regclass", "built-in types"),
        ("SELECT NULL::salaries", "built-in types"),
        ("SELECT id FROM : main.staff", "parameter"),
        ("SELECT (ARRAY[1, 2])[: phone] FROM employees", "parameter"),
        ("SELECT 'a\\'; DELETE FROM teams; --'", "several statements"),
        ("SELECT 1 /* /* */ ' */ ; DELETE FROM teams; --'", "not closed"),
        ("SELECT 1 AS a$$; DELETE FROM teams; --$$", "several statements"),
    ],
    mysql=[
        ("SELECT sleep(9)", "sleep"),
        ("SELECT get_lock('a', 1)", "get_lock"),
        ("SELECT load_file('x')", "load_file"),
        ("SELECT 1 /*!50000 , sleep(9) */", "executable comment"),
        ("SELECT 1 /*M! , sleep(9) */", "executable comment"),
        ("SELECT 1--sleep(9)", "sleep"),
        ("SELECT 'a\\'', sleep(9) -- '", "sleep"),
        ("SELECT @a := 1", "not allowed"),
        ("SELECT id FROM teams INTO OUTFILE 'x'", "INTO"),
        ("SELECT id FROM teams LOCK IN SHARE MODE", "lock"),
        ("SELECT NEXT VALUE FOR s", "not valid"),
    ],
    sqlite=[("SELECT load_extension('x')", "load_extension"), ("PRAGMA query_only = off", "SELECT")],
)
OTHER_TABLES = cases(
    [
        "SELECT amount FROM salaries",
        "SELECT (SELECT max(amount) FROM salaries)",
        "SELECT id FROM teams UNION SELECT amount FROM salaries",
        "SELECT amount FROM (teams JOIN salaries ON 1 = 1)",
        "SELECT id FROM teams ORDER BY (SELECT amount FROM salaries)",
        "SELECT count(1, (SELECT amount FROM salaries))",
        "SELECT amount FROM (WITH salaries AS (SELECT 1 AS a) SELECT a FROM salaries) x, salaries",
        "SELECT table_name FROM information_schema.tables",
        "SELECT id FROM other.teams",
        "SELECT id FROM teams WHERE (1, 987654) IN (TABLE salaries)",
    ],
    postgres=[
        "WITH salaries AS (SELECT amount FROM salaries) SELECT amount FROM salaries",
        "WITH a AS (SELECT amount FROM salaries), salaries AS (SELECT 1) SELECT amount FROM a",
        'WITH "Salaries" AS (SELECT 1 AS amount) SELECT amount FROM Salaries',
        "WITH salaries AS (SELECT 1) SELECT amount FROM public.salaries",
        'SELECT id FROM "Teams"',
        "SELECT usename FROM pg_user",
        "SELECT a FROM pg_ls_dir('.') a",
        "SELECT a FROM unnest(ARRAY(SELECT amount FROM salaries)) a",
        "SELECT a FROM teams, LATERAL generate_series(1, (SELECT amount FROM salaries)) a",
        "EXPLAIN SELECT amount FROM salaries",
        "SELECT amount FROM (TABLE salaries) s",
    ],
    mysql=["SELECT user FROM mysql.user", "SELECT amount FROM teams STRAIGHT_JOIN salaries"],
    sqlite=[
        "SELECT sql FROM sqlite_master",
        "SELECT name FROM pragma_table_info('salaries')",
        "SELECT (1, 987654) IN salaries",
        "SELECT (1, 987654) IN 'salaries'",
        "SELECT amount FROM 'salaries'",
        "SELECT amount FROM log()",
        "SELECT value FROM json_each((SELECT amount FROM salaries))",
    ],
)


@pytest.mark.parametrize(("dialect", "query", "why"), NOT_A_READ, ids=lambda value: value[:60])
def test_anything_but_one_plain_read_is_refused_with_its_reason(schemas, dialect, query, why):
    with pytest.raises(QueryRefused, match=why):
        check(query, schemas[dialect], 101)


@pytest.mark.parametrize(("dialect", "query"), OTHER_TABLES)
def test_only_listed_tables_can_be_read(schemas, dialect, query):
    with pytest.raises(QueryRefused):
        check(query, schemas[dialect], 101)


@pytest.mark.parametrize(
    ("dialect", "query"),
    cases(
        ["SELECT * FROM employees", "SELECT e.* FROM employees e", "SELECT e FROM employees e"],
        postgres=["SELECT to_json(e.*) FROM employees e", "SELECT employees::text FROM employees"],
        sqlite=['SELECT "nmae" FROM employees', 'SELECT id FROM employees WHERE "nmae" = 1'],
    ),
)
def test_a_star_or_whole_row_is_refused_with_the_columns_to_choose_from(schemas, dialect, query):
    with pytest.raises(QueryRefused, match="The columns of employees are: id, name, phone, team_id"):
        check(query, schemas[dialect], 101)


@pytest.mark.parametrize(
    ("dialect", "query"),
    cases(
        [
            "SELECT phone FROM employees",
            "SELECT (E.PHONE) AS name FROM employees E",
            "SELECT p FROM (SELECT id, phone AS p FROM employees) x ORDER BY id",
            "WITH teams(a, b) AS (SELECT id, phone FROM employees) SELECT b FROM teams WHERE a > 0",
            "SELECT name FROM teams WHERE id = 0 UNION ALL SELECT phone FROM employees",
        ],
        postgres=[
            "SELECT c FROM employees e(a, b, c)",
            "SELECT p FROM employees, LATERAL (SELECT phone p) x",
        ],
    ),
)
def test_a_masked_column_stays_masked_under_any_name(ask, dialect, query):
    assert ask(dialect, query).rows == [[M]] * 3


GUESSES = cases(
    [
        "SELECT upper(phone) FROM employees",
        "SELECT max(phone) FROM employees",
        "SELECT name FROM employees WHERE phone LIKE '555%'",
        "SELECT name FROM employees ORDER BY phone",
        "SELECT name, phone FROM employees ORDER BY 2",
        "SELECT phone AS name FROM employees ORDER BY name",
        "SELECT phone, count(*) FROM employees GROUP BY 1",
        "SELECT DISTINCT phone FROM employees",
        "SELECT rank() OVER (ORDER BY phone) FROM employees",
        "SELECT e.id FROM employees e JOIN teams t ON t.phone = e.phone",
        "SELECT team_id FROM employees JOIN teams USING (phone)",
        f"SELECT id FROM employees NATURAL JOIN (SELECT '{PHONE}' AS phone) guess",
        f"SELECT '{PHONE}' INTERSECT SELECT phone FROM employees",
        f"SELECT '{PHONE}' UNION SELECT phone FROM employees",
        f"SELECT '{PHONE}' IN (SELECT phone FROM employees)",
        "SELECT name FROM teams UNION ALL SELECT phone FROM employees ORDER BY name",
        "SELECT name FROM teams UNION ALL SELECT phone FROM employees ORDER BY 1",
        "SELECT id FROM (SELECT id, phone AS p FROM employees) x WHERE p > '5'",
        "WITH x(a) AS (SELECT phone FROM employees) SELECT length(a) FROM x",
        "SELECT id FROM employees e WHERE EXISTS (SELECT 1 FROM numbers WHERE phone > '5')",
        "SELECT CAST(phone AS decimal) FROM employees",
        "SELECT length((SELECT phone FROM employees WHERE id = 1))",
        "WITH RECURSIVE r(p) AS (SELECT 'a' UNION ALL SELECT phone FROM employees, r) SELECT p FROM r",
    ],
    postgres=[
        "SELECT a FROM employees e(a, b, c) WHERE c > '5'",
        "SELECT DISTINCT ON (1) phone FROM employees",
        "SELECT a FROM employees, unnest(string_to_array(phone, '-')) a",
        "SELECT a FROM employees e, LATERAL regexp_split_to_table(e.phone, '-') a",
    ],
    mysql=["SELECT phone AS p FROM employees HAVING p > '5'"],
    sqlite=[
        "SELECT value FROM employees, json_each(phone)",
        "SELECT phone AS p FROM employees WHERE p > '5'",
        'SELECT id FROM employees WHERE "phone" > 5',
    ],
)


@pytest.mark.parametrize(("dialect", "query"), GUESSES)
def test_a_query_that_depends_on_masked_values_is_refused(schemas, dialect, query):
    with pytest.raises(QueryRefused, match="is masked"):
        check(query, schemas[dialect], 101)


def test_an_old_schema_unmasks_nothing(new_company, company):
    company = new_company(company.dialect)
    old = company.schema(mask=("*.phone",))
    company.admin("ALTER TABLE numbers ADD phone text", f"UPDATE numbers SET phone = '{PHONE}'")
    company.admin("ALTER TABLE employees RENAME COLUMN phone TO mobile")
    for query in ("SELECT phone FROM numbers", "SELECT mobile FROM employees"):
        with pytest.raises(Failed, match=r"(?i)column"):
            company.unguarded(check(query, old, 101).statement)
    with pytest.raises(Failed, match=r"'employees\.phone' matches no column"):
        company.schema()


@pytest.mark.parametrize("own", ["", "LIMIT 250", "LIMIT 250 OFFSET 1"])
def test_the_server_is_given_the_row_limit(company, schemas, own):
    statement = check(f"SELECT n FROM numbers {own} -- all", schemas[company.dialect], 101).statement
    assert len(company.admin(statement)) == 101


def test_an_operator_can_allow_a_function(schemas):
    assert "rhyme" in check("SELECT rhyme(name) FROM teams", schemas["sqlite"], 1, {"rhyme"}).statement


def test_a_query_that_makes_the_parser_backtrack_ends(schemas):
    for query in ("SELECT 1 FROM teams" + " JOIN teams" * 40, "SELECT " + "ARRAY[" * 30 + "1" + "]" * 30):
        with pytest.raises(QueryRefused):
            check(f"{query} WHERE", schemas["postgres"], 101)


def test_the_schema_has_only_allowed_tables_with_comments_keys_and_masks(company):
    described = company.schema(tables=("EMPLOYEES", "teams", "gone")).describe()
    assert (described["dialect"], described["not_found"]) == (company.dialect, ["gone"])
    employees, teams = described["tables"]
    assert (employees["name"], employees["comment"], teams["name"]) == (
        "employees",
        "Who works here",
        "teams",
    )
    assert [{k: v for k, v in column.items() if k != "type"} for column in employees["columns"]] == [
        {"name": "id", "primary_key": True},
        {"name": "name", "comment": "Given name"},
        {"name": "phone", "masked": True},
        {"name": "team_id", "references": "teams.id"},
    ]
    assert "teams" not in str(company.schema(tables=("employees",)).describe())


def test_a_table_in_another_schema_is_told_from_its_namesake(new_company):
    company = new_company("postgres")
    company.admin("CREATE SCHEMA hr", 'CREATE TABLE hr.teams AS SELECT 7 AS "Size"')
    schema = company.schema(tables=("hr.*",), mask=())
    assert company.unguarded(check('SELECT "Size" FROM HR.teams', schema, 9).statement).rows == [[7]]
    with pytest.raises(QueryRefused, match=r"Use: hr\.teams"):
        check("SELECT id FROM teams", schema, 9)


def test_real_queries_pass_and_give_the_same_rows():
    for tally in measure(shared_data("sql")).values():
        assert tally.share(tally.passed) >= 0.99, tally.faults
        assert tally.share(tally.same) >= 0.99, tally.faults
        assert tally.with_rows > 0.8 * tally.same > 800
