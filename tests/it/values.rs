//! How each column type comes out.

use crate::support::database::{Database, Kind};
use crate::support::project::Project;
use crate::support::redis::Redis;

/// Stores each `(type, literal, JSON)` in a column of that type, and expects that JSON.
fn assert_json(database: &Database, cases: &[(&str, &str, &str)]) {
    let list = |part: fn(usize, &(&str, &str, &str)) -> String| {
        cases
            .iter()
            .enumerate()
            .map(|(index, case)| part(index, case))
            .collect::<Vec<_>>()
            .join(",")
    };
    let (columns, literals) =
        (list(|index, case| format!("c{index} {}", case.0)), list(|_, case| case.1.into()));
    database.sql(&format!("create table t (id int, {columns}); insert into t values (1, {literals}); insert into t (id) values (2)"));
    let redis = Redis::start();
    Project::new(
        database,
        &redis,
        "[jobs.t]\nquery = 'select * from t'\nkey = 't:{id}'\nomit = 'id'\nttl = '1h'",
    )
    .warm();

    let values = redis.get("t:1").unwrap();
    for (index, (sql_type, literal, json)) in cases.iter().enumerate() {
        let value = values.split(&format!("\"c{index}\":")).nth(1).unwrap();
        let value = value.split(&format!(",\"c{}\":", index + 1)).next().unwrap();
        let value = if index + 1 == cases.len() { &value[..value.len() - 1] } else { value };
        assert_eq!(value, *json, "{literal} as {sql_type}");
    }
    serde_json::from_str::<serde::de::IgnoredAny>(&values).unwrap();
    assert_eq!(
        redis.get("t:2").unwrap(),
        format!("{{{}}}", list(|index, _| format!("\"c{index}\":null")))
    );
}

#[test]
fn postgres_types() {
    let database = Database::new(Kind::Postgres);
    database.sql(
        "create type mood as enum ('sad', 'so so'); create type pair as (a int, b text);
         create domain cents as bigint; create domain ints as int[];",
    );
    assert_json(
        &database,
        &[
            ("bool", "true", "true"),
            ("smallint", "-7", "-7"),
            ("bigint", "9223372036854775807", "9223372036854775807"),
            (
                "numeric(40,10)",
                "'123456789012345678901234567890.1234500000'",
                "123456789012345678901234567890.1234500000",
            ),
            ("numeric", "'NaN'", r#""NaN""#),
            ("float8", "0.1", "0.1"),
            ("float8", "1e100", "1e+100"),
            ("float4", "'-Infinity'", r#""-Infinity""#),
            ("text", r"'\N'", r#""\\N""#),
            ("char(3)", "'a'", r#""a  ""#),
            ("bytea", r"'\x00ff5c'", r#""AP9c""#),
            ("date", "'2027-01-02'", r#""2027-01-02""#),
            ("date", "'0044-03-15 BC'", r#""-0043-03-15""#),
            ("time", "'03:04:05.5'", r#""03:04:05.5""#),
            ("timestamp", "'2027-01-02 03:04:05'", r#""2027-01-02T03:04:05""#),
            ("timestamptz", "'2027-01-02 03:04:05.678+02'", r#""2027-01-02T01:04:05.678+00:00""#),
            ("timestamptz", "'infinity'", r#""infinity""#),
            ("interval", "'1 day 2 hours'", r#""1 day 02:00:00""#),
            (
                "uuid",
                "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'",
                r#""a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11""#,
            ),
            ("json", r#"'{"b": 1.10, "a": [null]}'"#, r#"{"b": 1.10, "a": [null]}"#),
            ("jsonb", r#"'"text"'"#, r#""text""#),
            ("int[]", "'{{1,2},{3,NULL}}'", "[[1,2],[3,null]]"),
            ("int[]", "'[0:1]={5,6}'", "[5,6]"),
            ("int[]", "'{}'", "[]"),
            (
                "text[]",
                r#"array['a,b', 'NULL', null, '', 'q"\{}']"#,
                r#"["a,b","NULL",null,"","q\"\\{}"]"#,
            ),
            ("bool[]", "'{t,f}'", "[true,false]"),
            ("float8[]", "'{1.5,NaN}'", r#"[1.5,"NaN"]"#),
            ("bytea[]", r"array['\x01'::bytea]", r#"["AQ=="]"#),
            ("jsonb[]", r#"array['{"a": "b"}'::jsonb]"#, r#"[{"a": "b"}]"#),
            ("timestamptz[]", "'{2027-01-02 03:04:05+00}'", r#"["2027-01-02T03:04:05+00:00"]"#),
            (
                "box[]",
                "array[box '(1,1),(0,0)', box '(3,3),(2,2)']",
                r#"["(1,1),(0,0)","(3,3),(2,2)"]"#,
            ),
            ("mood", "'so so'", r#""so so""#),
            ("mood[]", "'{sad,so so}'", r#"["sad","so so"]"#),
            ("pair", "(1, 'x')", r#""(1,x)""#),
            ("cents", "12", "12"),
            ("cents[]", "'{12}'", "[12]"),
            ("ints", "'{1}'", "[1]"),
            ("inet", "'127.0.0.1/8'", r#""127.0.0.1/8""#),
            ("point", "'(1,2)'", r#""(1,2)""#),
            ("int4range", "'[1,3)'", r#""[1,3)""#),
            ("tsvector", "'a'", r#""'a'""#),
            ("bit(3)", "'101'", r#""101""#),
            ("money", "1.5", r#""$1.50""#),
        ],
    );
}

#[test]
fn mysql_types() {
    // The server's own zone is +09:00.
    assert_json(
        &Database::new(Kind::Mysql),
        &[
            ("boolean", "true", "1"),
            ("bigint unsigned", "18446744073709551615", "18446744073709551615"),
            ("int(5) zerofill", "42", "42"),
            ("decimal(6,2) zerofill", "0.5", "0.50"),
            (
                "decimal(40,10)",
                "-123456789012345678901234567890.12345",
                "-123456789012345678901234567890.1234500000",
            ),
            ("double", "1e100", "1e100"),
            ("float", "0.5", "0.5"),
            ("bit(9)", "b'100000001'", "257"),
            ("year", "2027", "2027"),
            ("varchar(9) character set latin1", "'é'", r#""é""#),
            ("varchar(9) collate utf8mb4_bin", "'text'", r#""text""#),
            ("longtext collate utf8mb4_bin", "'12'", r#""12""#),
            ("varbinary(9)", "x'00ff5c'", r#""AP9c""#),
            ("blob", "'a'", r#""YQ==""#),
            ("date", "'2027-01-02'", r#""2027-01-02""#),
            ("time", "'03:04:05'", r#""03:04:05""#),
            ("datetime(3)", "'2027-01-02 03:04:05.678'", r#""2027-01-02T03:04:05.678""#),
            ("timestamp null", "'2027-01-02 12:04:05'", r#""2027-01-02T03:04:05+00:00""#),
            ("json", r#"'{"a": [1, null]}'"#, r#"{"a": [1, null]}"#),
            ("enum('a','b')", "'b'", r#""b""#),
            ("set('a','b')", "'a,b'", r#""a,b""#),
            ("point", "point(0, 0)", r#""AAAAAAEBAAAAAAAAAAAAAAAAAAAAAAAAAA==""#),
        ],
    );
}

#[test]
fn sqlite_types() {
    assert_json(
        &Database::new(Kind::Sqlite),
        &[
            ("integer", "-9223372036854775808", "-9223372036854775808"),
            ("integer", "'not a number'", r#""not a number""#),
            ("boolean", "true", "1"),
            ("decimal(10,2)", "0.99", "0.99"),
            ("real", "9e999", r#""Infinity""#),
            ("text", "'12'", r#""12""#),
            ("text", "cast(x'ff' as text)", r#""/w==""#),
            ("blob", "x'00ff5c'", r#""AP9c""#),
            ("date", "'2027-01-02'", r#""2027-01-02""#),
            ("datetime", "'2027-01-02 03:04:05.678'", r#""2027-01-02T03:04:05.678""#),
            ("timestamp", "'2027-01-02 03:04:05+02:00'", r#""2027-01-02T01:04:05+00:00""#),
            ("datetime", "'last week'", r#""last week""#),
            ("json", r#"'{"a": [1.10]}'"#, r#"{"a": [1.10]}"#),
            ("json", "'{broken'", r#""{broken""#),
        ],
    );
}

#[test]
fn json_that_a_query_makes_nests() {
    for (kind, json) in [(Kind::Mysql, r#"{"j":["a"]}"#), (Kind::Sqlite, r#"{"j":["a"]}"#)] {
        let (database, redis) = (Database::new(kind), Redis::start());
        Project::new(
            &database,
            &redis,
            "[jobs.j]\nquery = \"select json_array('a') as j\"\nkey = 'j'\nttl = '1h'",
        )
        .warm();
        assert_eq!(redis.get("j").unwrap(), json);
    }
}

#[test]
fn mysql_expressions_and_views_keep_their_values() {
    let (database, redis) = (Database::with_items(Kind::Mysql, 9000), Redis::start());
    database.sql(r#"create table t (b bit(1), j json); insert into t values (0, '[1]'); create view v as select * from t limit 9"#);
    let query = "select ifnull(b, b) as i, (select max(b) from t) as m, j, (select json_arrayagg(1) from t) as a,
                 (select length(group_concat(repeat('x', 199))) from items) as whole from v";
    Project::new(
        &database,
        &redis,
        &format!("[jobs.v]\nquery = '''{query}'''\nkey = 'v'\nttl = '1h'"),
    )
    .warm();
    assert_eq!(redis.get("v").unwrap(), r#"{"i":0,"m":0,"j":[1],"a":[1],"whole":1799999}"#);
}

#[test]
fn bytes_are_raw_in_a_template_and_in_a_hash() {
    let (database, redis) = (Database::new(Kind::Postgres), Redis::start());
    let job = |name: &str, more: &str| {
        format!(
            "[jobs.{name}]\nquery = '''select '\\x00ff'::bytea as b, true as yes'''\nkey = '{name}'\nttl = '1h'\n{more}\n"
        )
    };
    Project::new(
        &database,
        &redis,
        &(job("text", "value = '<{b}>'") + &job("hash", "type = 'hash'")),
    )
    .warm();
    assert_eq!(redis.call::<Vec<u8>>(&["GET", "text"]), b"<\x00\xff>");
    assert_eq!(redis.call::<Vec<Vec<u8>>>(&["HVALS", "hash"]), [&b"\x00\xff"[..], b"true"]);
}

#[test]
fn a_score_may_be_a_time_but_not_a_word() {
    let (database, redis) = (Database::new(Kind::Postgres), Redis::start());
    let job = |score: &str| {
        format!(
            "[jobs.z]\ntype = 'zset'\nquery = \"select 'm' as m, {score} as s\"\nkey = 'z'\nvalue = '{{m}}'\nscore = 's'\nttl = '1h'"
        )
    };
    let project = Project::new(&database, &redis, &job("timestamptz '1970-01-02 00:00:01.5+00'"));
    project.warm();
    assert_eq!(redis.call::<f64>(&["ZSCORE", "z", "m"]), 86401.5);
    project.jobs(&job("'NaN'::float8"));
    project
        .run(&["warm"])
        .expect(1)
        .says("key `z`: the score `NaN` is neither a number nor a time");
}
