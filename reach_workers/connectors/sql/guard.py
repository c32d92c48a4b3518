"""The guard: refuses a model's query, or rewrites it into the statement that runs. Start at `check`.

The statement is the query's own tokens, so that it means what it would mean to the server, with three
changes. Each table is replaced by its full name, or by a subquery in which its masked columns are
constants. Each WITH query gets a name that no table has. A row limit is added. So the masks and the list of
tables hold even where this code and the server would resolve a name differently.
"""

import re
from collections import Counter
from collections.abc import Collection
from difflib import get_close_matches
from typing import NamedTuple

from sqlglot import exp

from reach_workers.connectors.sql.database import QueryRefused, Table
from reach_workers.connectors.sql.query import (
    ONLY_SELECT,
    TOO_COMPLEX,
    NameResolver,
    ParsedQuery,
    ancestry,
    sources_of,
    table_function,
)
from reach_workers.connectors.sql.schema import DatabaseSchema
from reach_workers.connectors.sql.spec import Dialect, quote
from reach_workers.results.masking import MASK


class CheckedQuery(NamedTuple):
    statement: str
    tables: list[Table]


def check(query: str, schema: DatabaseSchema, limit: int, functions: Collection[str] = ()) -> CheckedQuery:
    """Raises `QueryRefused`. `functions` are allowed besides the safe ones, and are in lower case."""
    try:
        text = ParsedQuery(query, schema.dialect)
        check_structure(text)
        check_functions(text, functions)
        names = NameResolver(text, schema)
        check_columns(names)
    except RecursionError:
        raise QueryRefused(TOO_COMPLEX) from None
    _pin_tables(names)
    # With a limit of ours, EXPLAIN would show the plan of another query.
    return CheckedQuery(
        text.explain + text.written() if text.explain else _limited(text, limit), names.tables
    )


def _pin_tables(names: NameResolver) -> None:
    text, dialect = names.text, names.schema.dialect
    numbered = {id(cte): quote(f"with query {n}", dialect) for n, cte in enumerate(text.all(exp.CTE), 1)}
    for cte in text.all(exp.CTE):
        text.replace(cte.args["alias"].this, numbered[id(cte)])
    for node, source in names.references:
        pinned = _table_reference(source, names.schema) if isinstance(source, Table) else numbered[id(source)]
        alias = "" if node.args.get("alias") else f" AS {text.token(node.this).text}"
        text.replace(node.this, f" {pinned}{alias} ")
        text.drop_qualifier(node.args.get("db"))
    for column in text.all(exp.Column):
        text.drop_qualifier(column.args.get("db"))


def _table_reference(table: Table, schema: DatabaseSchema) -> str:
    name = f"{quote(table.schema, schema.dialect)}.{quote(table.name, schema.dialect)}"
    if not table.has_masks:
        return name
    listed = (
        (f"'{MASK}' AS " if column.name.lower() in table.masked else "") + quote(column.name, schema.dialect)
        for column in table.columns
    )
    return f"(SELECT {', '.join(listed)} FROM {name})"


def _limited(text: ParsedQuery, limit: int) -> str:
    """Where the query has a limit in some other form, reading stops at ours all the same."""
    own = text.tree.args.get("limit")
    if not own and not text.tree.args.get("offset") and not isinstance(text.tree, exp.Subquery):
        return f"{text.written()} LIMIT {limit}"
    count = own and own.expression
    if isinstance(count, exp.Literal) and count.is_int and count.meta and float(count.name) > limit:
        text.replace(count, str(limit))
    return text.written()


# What a query may be made of

_WRITES = (exp.DML, exp.DDL, exp.Command, exp.Into, exp.Lock, exp.NextValueFor)
# Reserved words that the parser can mistake for a column, where a server would not.
_REFUSED_WORDS = {"into", "table", "current_user", "session_user", "current_role", "current_catalog"}
_TABLE_PARTS = {"this", "db", "alias", "joins", "ordinality"}
_TABLE_FUNCTIONS = {
    "postgres": "a function such as unnest()",
    "mysql": "JSON_TABLE()",
    "sqlite": "json_each() or json_tree()",
}


def check_structure(text: ParsedQuery) -> None:
    for node in text.nodes:
        if isinstance(node, _WRITES):
            raise QueryRefused(
                f"{ONLY_SELECT}: no writes, no INTO, no sequences, and no FOR UPDATE or other lock."
            )
        if isinstance(node, exp.From | exp.Join | exp.Lateral | exp.Table):
            _check_source(node, text.dialect)
        elif isinstance(node, exp.In) and (node.args.get("field") or node.args.get("unnest")):
            raise QueryRefused("After IN, write a list or a SELECT in parentheses.")
        elif isinstance(node, exp.Dot):  # PostgreSQL reads `(x).f` as the call `f(x)`
            raise QueryRefused(
                "A dot may stand only between a table and its column, or a schema and its table."
            )
        elif isinstance(node, exp.ObjectIdentifier) or _is_own_type(node):
            raise QueryRefused("Cast only to built-in types, such as text, numeric or date.")
    _check_words(text)


def _is_own_type(node: exp.Expr) -> bool:
    return isinstance(node, exp.DataType) and node.this == exp.DataType.Type.USERDEFINED


def _check_source(node: exp.Expr, dialect: Dialect) -> None:
    if function := table_function(node):
        allowed = _may_stand_in_from(function, dialect) and not node.args.get("db")
    elif isinstance(node, exp.Table):
        allowed = isinstance(node.this, exp.Identifier)
    else:
        allowed = isinstance(node.this, exp.Table | exp.Subquery | exp.Lateral | exp.Values | exp.Unnest)
    parts = {key for key, value in node.args.items() if value} if isinstance(node, exp.Table) else set()
    if not allowed or not parts <= _TABLE_PARTS:
        raise QueryRefused(
            "FROM and JOIN take a table, as `name` or `schema.name`, a subquery, "
            f"or {_TABLE_FUNCTIONS[dialect]}. Hints and samples are not allowed."
        )


def _may_stand_in_from(function: exp.Expr, dialect: Dialect) -> bool:
    if dialect == "sqlite":  # where `name(...)` reads the table of that name, even one called `log` or `date`
        return isinstance(function, exp.Anonymous) and function.name.lower() in ("json_each", "json_tree")
    return dialect == "postgres" or isinstance(function, exp.JSONTable)  # `check_functions` checks its name


def _check_words(text: ParsedQuery) -> None:
    words = [
        t.word for n, t in enumerate(text.tokens) if t.word and (not n or text.tokens[n - 1].text != ".")
    ]
    for word in _REFUSED_WORDS.intersection(words):
        raise QueryRefused(f"{word.upper()} is not allowed. If it is the name of a column, put it in quotes.")
    # Whatever the server takes for a subquery has to be one in the tree too, or its tables go unchecked.
    if not isinstance(text.tree, exp.Query) or words.count("select") != len(text.all(exp.Select)):
        raise QueryRefused("The query cannot be checked as it is written. Write it in plainer SQL.")


def check_functions(text: ParsedQuery, also: Collection[str]) -> None:
    """Goes by the names as written, since the parser gives several functions one node."""
    safe = SAFE[text.dialect]
    aliases = {text.index(each.this) for each in text.all(exp.TableAlias) if each.this and each.columns}
    for index, token in enumerate(text.tokens[:-1]):
        if token.kind not in ("word", "name") or text.tokens[index + 1].text != "(" or index in aliases:
            continue
        if token.kind == "name" or (index and text.tokens[index - 1].text == "."):
            raise QueryRefused(f"Call {token.value}() by its plain name, with no quotes and no schema.")
        if token.word not in safe and token.word not in KEYWORDS and token.word not in also:
            near = get_close_matches(token.word, safe, n=3, cutoff=0.7)
            hint = f" Similar ones that are: {', '.join(near)}." if near else ""
            raise QueryRefused(
                f"{token.text}() is not among the {text.dialect} functions that are allowed.{hint}"
            )


# How a query may use columns. A masked column reaches the server as a constant, so a query that filters,
# sorts or computes on one would get a wrong answer. That is why those are refused.

_ROW_IDS = {"rowid", "oid", "_rowid_"}


def check_columns(names: NameResolver) -> None:
    text = names.text
    for star in text.all(exp.Star):
        _check_star(star, names)
    for column in text.all(exp.Column):
        if not column.is_star and not names.origins(column):
            _check_unknown(column, names)
    if any(table.masked for table in names.tables):
        for node in text.nodes:
            if name := _misused(node, names):
                raise QueryRefused(
                    f"{name} is masked. It can be selected, and then shows as [masked], but it cannot be "
                    "used in an expression, filter, join, sort, group, DISTINCT or recursion, or in a set "
                    "operation other than UNION ALL."
                )


def _check_star(star: exp.Star, names: NameResolver) -> None:
    select = star.parent_select
    in_exists = select and star.parent is select and isinstance(select.parent, exp.Exists)
    item = star.parent if isinstance(star.parent, exp.Column) else star
    if not isinstance(item.parent, exp.Count) and not in_exists:
        raise _name_the_columns("SELECT * is not allowed: name the columns that you need.", star, names)


def _name_the_columns(problem: str, node: exp.Expr, names: NameResolver) -> QueryRefused:
    near = [table for source in next(names.scopes(node), []) if (table := names.table_of(source))]
    return QueryRefused(f"{problem} {names.schema.columns_of(near or names.tables)}".strip())


def _check_unknown(column: exp.Column, names: NameResolver) -> None:
    """Checks a name that is no column of any source. What passes is an alias, or fails on the server."""
    text, name = names.text, column.name.lower()
    if text.dialect == "sqlite" and name in _ROW_IDS and not any(table.has_masks for table in names.tables):
        return
    if column.table:
        _check_unknown_in_source(column, names)
    elif (source := names.source_named(column.this)) and not _is_sort_alias(column):
        if table_function(source):
            return  # its alias stands for the value that it gives
        raise _name_the_columns(
            f"{column.name} is a whole row: name the columns that you need.", column, names
        )
    elif text.dialect == "sqlite" and name not in text.aliases:
        # SQLite reads an unknown "name" as a string: meant in a comparison, a silent slip anywhere else.
        as_string = text.token(column.this).text.startswith('"') and _is_value(column)
        if name in _ROW_IDS or (column.this.quoted and not as_string):
            problem = f"There is no column {column.name}; a string goes in single quotes."
            raise _name_the_columns(problem, column, names)


def _check_unknown_in_source(column: exp.Column, names: NameResolver) -> None:
    """PostgreSQL would try `e.f` as the call `f(e)`."""
    source = names.source_named(column.args["table"])
    problem, name = f"{column.table} has no column {column.name}.", column.name.lower()
    if source and (table := names.table_of(source)):
        raise QueryRefused(f"{problem} {names.schema.columns_of([table])}")
    # It names a subquery's unnamed columns after their functions, or by number.
    automatic = name in SAFE["postgres"] or re.fullmatch(r"column\d+", name)
    if source and names.text.dialect == "postgres" and not automatic:
        raise QueryRefused(f"{problem} In its query, give the column that name with AS.")


def _is_sort_alias(column: exp.Column) -> bool:
    query = column.find_ancestor(exp.Query)
    named = query and column.name.lower() in map(str.lower, query.named_selects)
    return bool(named and column.find_ancestor(exp.Order, exp.Group, exp.Having))


def _is_value(column: exp.Column) -> bool:
    parent = column.parent
    if isinstance(parent, exp.Predicate):
        return column.arg_key != "this" or isinstance(parent.expression, exp.Column)
    return not isinstance(
        parent, exp.Select | exp.Alias | exp.Ordered | exp.Group | exp.Distinct | exp.AggFunc
    )


def _misused(node: exp.Expr, names: NameResolver) -> str | None:
    """The name of a masked column on whose values this node depends."""
    if isinstance(node, exp.Column):
        return _misused_column(node, names)
    if isinstance(node, exp.Join):
        return _misused_in_join(node, names)
    if isinstance(node, exp.Literal) and node.is_int and (query := _sorted_or_grouped(node)):
        numbered = enumerate(names.outputs(query), 1)
        return next((each.name for n, each in numbered if each.masked and str(n) == node.name), None)
    if isinstance(node, exp.Query) and _compares_rows(node):
        return next((each.name for each in names.outputs(node) if each.masked), None)
    return None


def _misused_column(column: exp.Column, names: NameResolver) -> str | None:
    place, holder = next(pair for pair in ancestry(column) if not isinstance(pair[1], exp.Alias | exp.Paren))
    if isinstance(holder, exp.Select) and place.arg_key == "expressions":
        return None
    found = names.origins(column)
    if not column.table and (not found or _sorted_or_grouped(column)):
        query = column.find_ancestor(exp.Query)
        aliased = [each for each in names.outputs(query) if each.name == column.name.lower()] if query else []
        found = aliased or found
    return column.name if any(each.masked for each in found) else None


def _sorted_or_grouped(node: exp.Expr) -> exp.Expr | None:
    """The query whose ORDER BY, GROUP BY or DISTINCT ON has this node as a whole term."""
    wrappers = (exp.Ordered, exp.Paren, exp.Collate, exp.Tuple, exp.Rollup, exp.Cube, exp.GroupingSets)
    clause = next(parent for _, parent in ancestry(node) if not isinstance(parent, wrappers))
    is_term = isinstance(clause, exp.Order | exp.Group | exp.Distinct)
    return clause.parent if is_term and isinstance(clause.parent, exp.Query) else None


def _misused_in_join(join: exp.Join, names: NameResolver) -> str | None:
    keys = {each.name.lower() for each in join.args.get("using") or ()}
    if not (select := join.parent_select) or not (keys or join.method == "NATURAL"):
        return None
    every = [output for source in sources_of(select) for output in names.outputs(source)]
    keys = keys or {name for name, count in Counter(each.name for each in every).items() if count > 1}
    return next((each.name for each in every if each.masked and each.name in keys), None)


def _compares_rows(query: exp.Query) -> bool:
    """Whether its rows are compared or computed with, rather than only passed on."""
    distinct = query.args.get("distinct")
    if isinstance(query, exp.Intersect | exp.Except) or distinct is True:
        return True
    if distinct and not distinct.args.get("on"):
        return True
    if isinstance(query.parent, exp.CTE) and isinstance(query, exp.Union):
        return any(table.name.lower() == query.parent.alias.lower() for table in query.find_all(exp.Table))
    passes_on = (exp.From, exp.Lateral, exp.CTE, exp.Subquery, exp.SetOperation, exp.Exists, exp.Join)
    return bool(query.parent) and not (
        isinstance(query.parent, passes_on) and query.arg_key in ("this", "expression")
    )


# Built-in functions that only compute: none reads a file or a table, waits, locks or writes


def _word_set(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


# What else may stand before a parenthesis.
KEYWORDS = _word_set(
    "select distinct all any some exists from join lateral on using where and or xor not in is like ilike",
    "glob regexp rlike between div case when then else as materialized by having over filter group",
    "union intersect except limit offset first next values row rows range array cube rollup sets",
    "grouping interval zone to for escape both leading trailing overlaps symmetric cast",
    "char character varchar varying nchar binary bit decimal numeric float time timestamp datetime",
    "distinctrow varbit timetz dec double columns",
)

_COMMON = """
    count sum avg min max row_number rank dense_rank percent_rank cume_dist ntile lag lead first_value
    last_value nth_value coalesce nullif abs round ceil ceiling floor sign sqrt power pow exp ln log log10
    mod pi sin cos tan asin acos atan atan2 degrees radians length lower upper trim ltrim rtrim substr
    substring replace concat concat_ws format octet_length date sinh cosh tanh asinh acosh atanh
"""
_SERVERS = """
    stddev stddev_pop stddev_samp variance var_pop var_samp bit_and bit_or bit_xor percentile_cont
    percentile_disc greatest least cot char_length character_length bit_length left right lpad rpad repeat
    reverse position ascii chr md5 regexp_replace regexp_substr regexp_instr regexp_like extract now
    current_time current_timestamp localtime localtimestamp to_char version current_date
"""
_POSTGRES = """
    array_agg string_agg bool_and bool_or every mode corr covar_pop covar_samp regr_slope regr_intercept
    regr_r2 regr_count trunc cbrt gcd lcm scale width_bucket random num_nulls num_nonnulls btrim initcap
    strpos split_part starts_with translate overlay to_hex encode decode sha256 regexp_match regexp_matches
    regexp_count regexp_split_to_array string_to_array array_to_string array_length array_position
    array_remove array_append array_cat cardinality unnest generate_series age date_part date_trunc date_bin
    make_date make_time make_timestamp make_timestamptz make_interval justify_days justify_hours
    justify_interval isfinite timezone timestamptz to_date to_number to_timestamp to_json to_jsonb json_agg
    jsonb_agg json_object_agg jsonb_object_agg json_build_object jsonb_build_object json_build_array
    jsonb_build_array json_array_length jsonb_array_length json_extract_path jsonb_extract_path
    json_extract_path_text jsonb_extract_path_text json_typeof jsonb_typeof json_array_elements
    jsonb_array_elements json_array_elements_text jsonb_array_elements_text json_object_keys
    jsonb_object_keys jsonb_path_exists jsonb_path_query jsonb_path_query_first jsonb_pretty row_to_json
    to_tsvector to_tsquery plainto_tsquery websearch_to_tsquery ts_rank int4range numrange daterange tsrange
    tstzrange isempty int8range lower_inc upper_inc lower_inf upper_inf range_agg quote_literal quote_ident
    quote_nullable json_each jsonb_each json_each_text jsonb_each_text json_to_record jsonb_to_record
    json_to_recordset jsonb_to_recordset generate_subscripts regexp_split_to_table string_to_table
    array_upper array_lower array_dims array_ndims array_prepend array_replace array_positions array_to_json
    jsonb_set jsonb_insert json_strip_nulls jsonb_strip_nulls jsonb_path_query_array jsonb_path_match
    json_object jsonb_object any_value regr_avgx regr_avgy regr_sxx regr_sxy regr_syy factorial trim_scale
    min_scale sind cosd tand sha224 sha384 sha512 convert_from convert_to normalize phraseto_tsquery
    ts_rank_cd ts_headline setweight clock_timestamp statement_timestamp transaction_timestamp
    gen_random_uuid pg_typeof pg_size_pretty host masklen network family
"""
_MYSQL = """
    group_concat std median if ifnull isnull convert truncate log2 rand conv crc32 sha1 sha2 hex unhex
    to_base64 from_base64 lcase ucase mid instr locate substring_index find_in_set field elt space strcmp
    soundex match against curdate curtime utc_date utc_time utc_timestamp year quarter month monthname week
    weekday weekofyear yearweek day dayname dayofmonth dayofweek dayofyear hour minute second microsecond
    last_day date_add date_sub adddate subdate addtime subtime datediff timediff timestampadd timestampdiff
    period_add period_diff date_format time_format str_to_date makedate maketime from_days to_days
    from_unixtime unix_timestamp sec_to_time time_to_sec convert_tz json_array json_object json_arrayagg
    json_objectagg json_extract json_value json_unquote json_contains json_contains_path json_keys
    json_length json_type json_valid json_search inet_aton inet_ntoa inet6_aton inet6_ntoa is_ipv4 is_ipv6
    quote insert bin oct ord sha bit_count make_set export_set any_value sysdate to_seconds get_format uuid
    bin_to_uuid uuid_to_bin json_table json_quote json_query json_exists json_depth json_overlaps json_pretty
    json_set json_insert json_replace json_remove json_merge_patch json_merge_preserve json_array_append
"""
_SQLITE = """
    total group_concat string_agg ifnull iif typeof trunc log2 random instr printf quote hex unicode
    julianday strftime unixepoch timediff json json_array json_object json_extract json_array_length
    json_type json_valid json_quote json_group_array json_group_object json_each json_tree json_set
    json_insert json_replace json_remove json_patch json_pretty if unhex soundex sqlite_version
"""

SAFE: dict[Dialect, frozenset[str]] = {
    "postgres": _word_set(_COMMON, _SERVERS, _POSTGRES),
    "mysql": _word_set(_COMMON, _SERVERS, _MYSQL),
    "sqlite": _word_set(_COMMON, _SQLITE),
}
