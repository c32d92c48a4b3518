"""Built-in functions that only compute: none reads a file, a setting or a table, waits, locks or writes."""

from reach_workers.connectors.sql.spec import Dialect


def _words(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


# What else may stand before a parenthesis.
KEYWORDS = _words(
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
    "postgres": _words(_COMMON, _SERVERS, _POSTGRES),
    "mysql": _words(_COMMON, _SERVERS, _MYSQL),
    "sqlite": _words(_COMMON, _SQLITE),
}
