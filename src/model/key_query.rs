//! A job's `lookup`: a query for one key, with `:column` for each part of it.

use std::ops::Range;

use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use super::query::offset;
use super::{Dialect, Error, Query, Result};

/// With any of these outside parentheses, one row may depend on others, or a condition may not
/// bind the whole query.
const NARROW_WORDS: [&str; 14] = [
    "limit",
    "fetch",
    "offset",
    "distinct",
    "over",
    "group",
    "having",
    "union",
    "intersect",
    "except",
    "or",
    "xor",
    "between",
    "case",
];
/// MySQL and SQLite take a bare column beside these. Then all keys would share one row.
const AGGREGATES: [&str; 16] = [
    "count",
    "sum",
    "total",
    "min",
    "max",
    "avg",
    "group_concat",
    "string_agg",
    "json_arrayagg",
    "json_objectagg",
    "json_group",
    "jsonb_group",
    "bit_and",
    "bit_or",
    "std",
    "var",
];

#[derive(Clone, Debug)]
pub struct KeyQuery {
    sql: String,
    /// Where each `:column` stands, and which of the key's columns it is.
    holes: Vec<(Range<usize>, usize)>,
    /// A column that is only ever used as `… and name = :column`, and where that `=` stands. One
    /// query can then take many of its values.
    wide: Option<(usize, usize)>,
    blank: Query,
}

impl KeyQuery {
    /// `columns` are those of the job's key.
    pub fn parse(text: &str, dialect: Dialect, columns: &[String]) -> Result<Self> {
        let sql = Query::parse(text, dialect)?.sql().to_owned();
        let tokens = Tokenizer::new(dialect.grammar(), &sql).tokenize_with_location();
        let mut tokens =
            tokens.map_err(|error| Error::permanent(format!("is not SQL: {error}")))?;
        tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));

        let (mut holes, mut places, mut brackets) = (Vec::new(), Vec::new(), 0);
        for (at, pair) in tokens.windows(2).enumerate() {
            match (&pair[0].token, &pair[1].token) {
                (Token::LBracket, _) => brackets += 1,
                (Token::RBracket, _) => brackets -= 1,
                (Token::Colon, Token::Word(word)) if pair[0].span.end == pair[1].span.start => {
                    match columns.iter().position(|name| name.eq_ignore_ascii_case(&word.value)) {
                        Some(column) => {
                            holes.push((
                                offset(&sql, pair[0].span.start)..offset(&sql, pair[1].span.end),
                                column,
                            ));
                            places.push((at, column));
                        }
                        // A slice of an array.
                        None if brackets > 0 => {}
                        None => {
                            let error = Error::permanent(format!(
                                "uses :{}, which is no column of `key`",
                                word.value
                            ));
                            return Err(error.help(format!("those are {}", columns.join(", "))));
                        }
                    }
                }
                _ => {}
            }
        }
        let uses =
            |name: &String| places.iter().filter(|(_, column)| columns[*column] == *name).count();
        if let Some(unused) = columns.iter().find(|name| uses(name) == 0) {
            let help = format!(
                "pick the key's rows with a condition such as `where {unused} = :{unused}`"
            );
            return Err(Error::permanent(format!("does not use :{unused}")).help(help));
        }
        let wide = places
            .iter()
            .rev()
            .find(|(at, column)| uses(&columns[*column]) == 1 && can_widen(&tokens, *at));
        let wide = wide.map(|(at, column)| (*column, offset(&sql, tokens[at - 1].span.start)));
        let blank = Query::parse(&fill(&sql, &holes, |_| "null"), dialect)?;
        Ok(Self { sql, holes, wide, blank })
    }

    pub fn sql(&self) -> &str {
        &self.sql
    }

    /// With NULL for every part, to learn its columns from.
    pub fn blank(&self) -> &Query {
        &self.blank
    }

    /// The key's column in which the keys of one statement may differ.
    pub fn wide_column(&self) -> Option<usize> {
        self.wide.map(|(column, _)| column)
    }

    /// The statement for some keys, each given as a literal for each column. They differ only in
    /// the wide column.
    pub fn statement(&self, keys: &[&[String]]) -> String {
        let Some((wide, equals)) = self.wide.filter(|_| keys.len() > 1) else {
            return fill(&self.sql, &self.holes, |column| &keys[0][column]);
        };
        let list =
            format!("in ({})", Vec::from_iter(keys.iter().map(|key| &*key[wide])).join(", "));
        let mut holes = self.holes.clone();
        holes
            .iter_mut()
            .filter(|(_, column)| *column == wide)
            .for_each(|(place, _)| place.start = equals);
        fill(&self.sql, &holes, |column| if column == wide { &list } else { &keys[0][column] })
    }
}

fn fill<'a>(
    sql: &str,
    holes: &[(Range<usize>, usize)],
    literal: impl Fn(usize) -> &'a str,
) -> String {
    let (mut filled, mut from) = (String::new(), 0);
    for (place, column) in holes {
        // Without the spaces, a minus before a negative number would begin a comment.
        filled.extend([&sql[from..place.start], " ", literal(*column), " "]);
        from = place.end;
    }
    filled + &sql[from..]
}

/// Whether the parameter whose colon is token `at` is in a plain condition of a plain query.
fn can_widen(tokens: &[TokenWithSpan], at: usize) -> bool {
    let keyword = |token: &Token| {
        if let Token::Word(word) = token { word.keyword } else { Keyword::NoKeyword }
    };
    // The tokens outside subqueries, and how deep in parentheses each is.
    let (mut outer, mut open) = (Vec::new(), Vec::new());
    for (index, token) in tokens.iter().map(|token| &token.token).enumerate() {
        match token {
            Token::LParen => open.push(tokens.get(index + 1).is_some_and(|next| {
                matches!(keyword(&next.token), Keyword::SELECT | Keyword::WITH)
            })),
            Token::RParen => _ = open.pop(),
            _ if !open.contains(&true) => outer.push((index, open.len(), token)),
            _ => {}
        }
    }
    let is_plain = outer.iter().all(|(index, depth, token)| {
        let Token::Word(word) = token else {
            return *depth > 0
                || **token != Token::StringConcat
                || *index < at.min(where_of(&outer));
        };
        let (name, is_call) = (
            word.value.to_lowercase(),
            tokens.get(index + 1).is_some_and(|next| next.token == Token::LParen),
        );
        !(word.quote_style.is_none()
            && (name == "over" || *depth == 0 && NARROW_WORDS.contains(&&*name))
            || is_call && AGGREGATES.iter().any(|start| name.starts_with(start)))
    });
    let Some(place) = outer.iter().position(|(index, depth, _)| (*index, *depth) == (at, 0)) else {
        return false;
    };
    let mut before = tokens[..at].iter().rev().map(|token| &token.token);
    let is_name = |token: &&Token| match token {
        Token::Word(word) => {
            !matches!(word.keyword, Keyword::WHERE | Keyword::AND | Keyword::NOT | Keyword::IS)
        }
        other => **other == Token::Period,
    };
    is_plain
        && where_of(&outer[..place]) < at
        && before.next() == Some(&Token::Eq)
        && before
            .find(|token| !is_name(token))
            .is_some_and(|token| matches!(keyword(token), Keyword::WHERE | Keyword::AND))
        && tokens
            .get(at + 2)
            .is_none_or(|next| matches!(keyword(&next.token), Keyword::AND | Keyword::ORDER))
}

/// The index of the query's own `WHERE`. After it, MySQL's `||` is an `OR`.
fn where_of(outer: &[(usize, usize, &Token)]) -> usize {
    let is_where =
        |token: &Token| matches!(token, Token::Word(word) if word.keyword == Keyword::WHERE);
    outer
        .iter()
        .find(|(_, depth, token)| *depth == 0 && is_where(token))
        .map_or(usize::MAX, |(index, ..)| *index)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(sql: &str, columns: &[&str]) -> Result<KeyQuery> {
        KeyQuery::parse(
            sql,
            Dialect::Postgres,
            &Vec::from_iter(columns.iter().map(|name| name.to_string())),
        )
    }

    #[test]
    fn only_real_parameters_are_filled_in() {
        let query =
            parse("select 'é :id', a[1:n], b::id -- :id\nfrom t where id = 1-:ID::int;", &["id"])
                .unwrap();
        assert_eq!(
            query.statement(&[&["-7".into()]]),
            "select 'é :id', a[1:n], b::id -- :id\nfrom t where id = 1- -7 ::int"
        );
        assert!(
            parse("select 1 where id = :di", &["id"]).unwrap_err().message.contains(":di, which")
        );
        assert!(
            parse("select 1 where id = $1", &["id"]).unwrap_err().message.contains("not use :id")
        );
    }

    #[test]
    fn keys_share_a_statement_only_where_that_cannot_change_their_rows() {
        let query =
            parse("select * from t where a = :a and t.\"b\"=:b order by c", &["a", "b"]).unwrap();
        let keys = [["1", "2"], ["1", "3"]].map(|key| key.map(String::from));
        assert_eq!(
            query.statement(&[&keys[0], &keys[1]]),
            "select * from t where a =  1  and t.\"b\" in (2, 3)  order by c"
        );

        let is_wide = |sql: &str| parse(sql, &["id"]).unwrap().wide_column().is_some();
        assert!(is_wide(
            "select a || b, lower(c), (select max(x) from u limit 1) from t where (a or b) and id = :id"
        ));
        for narrow in [
            "select * from t where id = :id limit 1",
            "select * from t where a or id = :id",
            "select * from t where a || b and id = :id",
            "select * from t where not id = :id",
            "select * from t where a between b and id = :id",
            "select * from t where id = :id + 1",
            "select * from t where id >= :id",
            "select * from t where id = :id and parent <> :id",
            "select * from t left join u on a and u.id = :id where b",
            "select * from t where id in (select a from u where id = :id)",
            "select id, coalesce(sum(a), 0) from t where id = :id",
            "select id, abs(rank() over (order by a)) from t where id = :id",
            "select distinct on (a) * from t where id = :id",
        ] {
            assert!(!is_wide(narrow), "{narrow}");
        }
    }
}
