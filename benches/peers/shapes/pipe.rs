//! The pipe for any shape: a query whose rows are the cache's own commands.

use crate::support::database::Kind;

/// One command for each row, in which every word but the first is an SQL expression.
pub type Words<'a> = &'a [&'a str];

fn line_end(kind: Kind) -> &'static str {
    match kind {
        Kind::Postgres => r"E'\r\n'",
        Kind::Mysql => r"'\r\n'",
        Kind::Sqlite => "char(13, 10)",
    }
}

fn bulks(kind: Kind, words: &[&str]) -> String {
    let (end, length) =
        (line_end(kind), if kind == Kind::Postgres { "octet_length" } else { "length" });
    let bulk = |word: &&str| format!("'$' || {length}({word}) || {end} || {word} || {end}");
    Vec::from_iter(words.iter().map(bulk)).join(" || ")
}

/// A command that has so many `more` words than these.
fn command(kind: Kind, words: Words, more: &str) -> String {
    let name = format!("'{}'", words[0]);
    let all = bulks(kind, &[&[&*name], &words[1..]].concat());
    format!("'*' || ({}{more}) || {} || {all}", words.len(), line_end(kind))
}

/// So that the database works out each of the columns once.
fn fenced(kind: Kind, rows: &str) -> String {
    match kind {
        Kind::Postgres => format!("({rows} offset 0) t"),
        Kind::Sqlite => format!("({rows} limit -1 offset 0) t"),
        Kind::Mysql => format!("({rows}) t"),
    }
}

pub fn for_each_row(kind: Kind, rows: &str, commands: &[Words]) -> String {
    let all = Vec::from_iter(commands.iter().map(|words| command(kind, words, "")));
    format!("select {} from {}", all.join(" || "), fenced(kind, rows))
}

/// One command for the `rows` of each key `k`, or for each thousand by their `id`.
pub fn for_each_key(rows: &str, name: &str, member: Words) -> String {
    let kind = Kind::Postgres;
    let (head, member) = (
        command(kind, &[name, "k"], &format!(" + {} * count(*)", member.len())),
        bulks(kind, member),
    );
    format!(
        "select {head} || string_agg({member}, '' order by id) from {} group by id / 1000, k order by id / 1000",
        fenced(kind, rows)
    )
}

/// For `rows` with a key `k` and a value `v`.
pub fn for_memcached(rows: &str) -> String {
    format!(
        r"select 'set ' || k || ' 0 0 ' || octet_length(v) || E' noreply\r\n' || v || E'\r' from {}",
        fenced(Kind::Postgres, rows)
    )
}
