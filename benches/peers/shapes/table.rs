//! The shapes: a table, its job, and the fastest thing that a user could write in its place.

use super::pipe::{for_each_key, for_each_row, for_memcached};
use crate::support::database::Kind::{self, Mysql, Postgres, Sqlite};

pub struct Shape {
    pub name: &'static str,
    pub source: Kind,
    /// The query that makes the table `t`, which has an `id`, and a `stock` that is in each value.
    pub table: String,
    /// The job's settings but for its query. Each key starts with `k:`.
    pub job: String,
    /// A query whose rows are commands.
    pub pipe: String,
    pub place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Node,
    /// It holds five times as many other keys, which have TTLs.
    Crowded,
    /// A round trip takes a millisecond longer.
    Far,
    Cluster,
    Memcached,
}

const STRINGS: &str = "select 'k:' || id as k, row_to_json(t)::text as v from t";
const TTL: &str = "(3600 + floor(random() * 360))::text as ttl";
const HASH: [&str; 18] = [
    "HSET",
    "k",
    "'id'",
    "id",
    "'sku'",
    "sku",
    "'name'",
    "name",
    "'price'",
    "price",
    "'stock'",
    "stock",
    "'active'",
    "active",
    "'updated_at'",
    "updated_at",
    "'description'",
    "description",
];
const FIELDS: &str = "'k:' || id as k, id::text, sku, name, price::text, stock::text, active::text,
    to_json(updated_at) #>> '{}' as updated_at, description";

fn strings(name: &'static str, table: &str) -> Shape {
    Shape {
        name,
        source: Postgres,
        table: table.to_owned(),
        job: "key = 'k:{id}'\nttl = 'never'".into(),
        pipe: for_each_row(Postgres, STRINGS, &[&["SET", "k", "v"]]),
        place: Place::Node,
    }
}

fn products(name: &'static str) -> Shape {
    strings(name, "select * from products")
}

fn keyed_by(name: &'static str, code: &str) -> Shape {
    Shape {
        job: "key = 'k:{code}'\nttl = 'never'".into(),
        pipe: for_each_row(Postgres, &STRINGS.replace("|| id", "|| code"), &[&["SET", "k", "v"]]),
        ..strings(name, &format!("select {code} as code, * from products"))
    }
}

/// Of `kind`, with the rows of each `owner` under one key.
fn collections(name: &'static str, kind: &str, owner: &str) -> Shape {
    let (command, member, score): (_, &[_], _) = match kind {
        "set" => ("SADD", &["v"], ""),
        "zset" => ("ZADD", &["score", "v"], "score = 'price'"),
        _ => ("RPUSH", &["v"], ""),
    };
    let rows =
        "select id, 'k:' || owner as k, sku || '/' || stock as v, price::text as score from t";
    Shape {
        job: format!(
            "type = '{kind}'\nkey = 'k:{{owner}}'\nvalue = '{{sku}}/{{stock}}'\nttl = 'never'\n{score}"
        ),
        pipe: for_each_key(rows, command, member),
        ..strings(name, &format!("select id, {owner} as owner, sku, price, stock from products"))
    }
}

/// The products in another database, whose `json` of a row is as preheat writes it.
fn elsewhere(name: &'static str, source: Kind, table: String, json: &str) -> Shape {
    let rows = format!("select 'k:' || id as k, {json} as v from t");
    Shape {
        source,
        pipe: for_each_row(source, &rows, &[&["SET", "k", "v"]]),
        ..strings(name, &table)
    }
}

pub fn all(rows: u64) -> Vec<Shape> {
    let columns =
        |column: &dyn Fn(u64) -> String, count| Vec::from_iter((0..count).map(column)).join(", ");
    let mixed = |n: u64| match n % 4 {
        0 => format!("(id * {n} % 9973)::int as count_{n}"),
        1 => format!("substr(name, {}, 12) as text_{n}", n % 20),
        2 => format!("price + {n} as amount_{n}"),
        _ => format!("id % {n} = 0 as flag_{n}"),
    };
    let sparse = |n: u64| format!("case when id % 10 = {} then sku end as option_{n}", n % 10);
    let documents = r#"select id, stock, array[id % 7, id % 11, id % 13] as sizes, array[sku, name, 'a "b"'] as labels,
        jsonb_build_object('name', name, 'price', price, 'more', jsonb_build_array(sku, active)) as details from products"#;
    // Markup, in which a quote or a line break comes every few dozen bytes.
    let pages = format!(
        r#"select id, stock, repeat('<li class="item">' || name || E'</li>\n', 1600) as html from products where id <= {}"#,
        (rows / 200).max(100)
    );
    let tagged =
        "select 'k:' || id as k, row_to_json(t)::text as v, 'tag:stock:' || stock as tag from t";
    let arrays = "select 'k:' || owner as k, '[' || string_agg(row_to_json(t)::text, ',' order by id) || ']' as v from t group by owner";
    vec![
        products("Strings"),
        Shape {
            job: "key = 'k:{id}'\nttl = '1h'".into(),
            pipe: for_each_row(Postgres, &STRINGS.replace(" from", &format!(", {TTL} from")), &[&["SET", "k", "v", "'EX'", "ttl"]]),
            ..products("Strings with a TTL")
        },
        keyed_by("UUID keys", "md5(id::text)::uuid"),
        keyed_by("Text keys", "'Größe ' || md5(sku) || ' / ' || left(name, 8 + (id % 30)::int)"),
        strings("60 columns, a fifth of the rows", &format!("select id, stock, {} from products where id <= {}", columns(&mixed, 58), (rows / 5).max(100))),
        strings("100 kB values, a 200th of the rows", &pages),
        strings("JSON and array columns", documents),
        strings("90% NULLs", &format!("select id, stock, {} from products", columns(&sparse, 20))),
        Shape {
            job: "key = 'k:{id}'\nttl = 'never'\ntags = ['stock:{stock}']".into(),
            pipe: for_each_row(Postgres, tagged, &[&["SET", "k", "v"], &["SADD", "tag", "k"]]),
            ..products("Tags")
        },
        Shape {
            job: "type = 'hash'\nkey = 'k:{id}'\nttl = 'never'".into(),
            pipe: for_each_row(Postgres, &format!("select {FIELDS} from t"), &[&HASH]),
            ..products("Hashes")
        },
        Shape {
            job: "type = 'hash'\nkey = 'k:{id}'\nttl = '1h'".into(),
            pipe: for_each_row(Postgres, &format!("select {FIELDS}, {TTL} from t"), &[&HASH, &["EXPIRE", "k", "ttl"]]),
            ..products("Hashes with a TTL")
        },
        Shape {
            job: "type = 'array'\nkey = 'k:{owner}'\nttl = 'never'".into(),
            pipe: for_each_row(Postgres, arrays, &[&["SET", "k", "v"]]),
            ..strings("Arrays of 10", "select id / 10 as owner, * from products")
        },
        collections("Sets of 2", "set", "id / 2"),
        collections("Sorted sets of 2", "zset", "id / 2"),
        collections("Lists of 2", "list", "id / 2"),
        collections("One set", "set", "1"),
        collections("One sorted set", "zset", "1"),
        collections("One list", "list", "1"),
        elsewhere(
            "From MariaDB",
            Mysql,
            format!(
                "select cast(seq as signed) as id, concat('Product ', md5(seq)) as name, cast(seq % 500 as signed) as stock,
                 repeat(md5(seq * 7), 5) as description from seq_1_to_{rows}"
            ),
            r#"concat('{"id":', id, ',"name":', json_quote(name), ',"stock":', stock, ',"description":', json_quote(description), '}')"#,
        ),
        elsewhere(
            "From SQLite",
            Sqlite,
            format!(
                "with recursive n (id) as (select 1 union all select id + 1 from n where id < {rows})
                 select id, 'Product ' || hex(randomblob(16)) as name, id % 500 as stock, hex(randomblob(80)) as description from n"
            ),
            "json_object('id', id, 'name', name, 'stock', stock, 'description', description)",
        ),
        Shape { place: Place::Crowded, ..products("Beside 5 times as many other keys") },
        Shape { place: Place::Far, ..products("Redis 1 ms away") },
        Shape { place: Place::Cluster, pipe: STRINGS.into(), ..products("Cluster of three") },
        Shape { place: Place::Memcached, pipe: for_memcached(STRINGS), ..products("Memcached") },
    ]
}
