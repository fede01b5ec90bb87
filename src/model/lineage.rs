//! What a query's text tells of how a changed row bears on its result.
//!
//! In doubt it says that a row may bear on any key. That costs a full run, where a wrong guess
//! would leave a key stale.

use sqlparser::ast::{
    Expr, ObjectName, Select, SelectItem, SelectItemQualifiedWildcardKind, Statement, TableFactor,
};
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Token, Tokenizer};

use super::query::{column_name, first_select};
use super::{Dialect, Query, TableName};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rivalry {
    None,
    /// One row can push another out of the result.
    ForPlaces,
    /// One row can change what another holds.
    ForValues,
}

/// All names are in lower case, but for those of columns.
pub struct Lineage {
    /// The tokens, with words unquoted.
    words: Vec<String>,
    /// The first `SELECT`, if the parser follows the query.
    select: Option<Select>,
}

impl Lineage {
    pub fn of(query: &Query, dialect: Dialect) -> Self {
        let tokens = Tokenizer::new(dialect.grammar(), query.sql()).tokenize().unwrap_or_default();
        let words = tokens.into_iter().filter_map(|token| match token {
            Token::Whitespace(_) => None,
            Token::Word(word) => Some(word.value.to_lowercase()),
            other => Some(other.to_string()),
        });
        let select = match Parser::parse_sql(dialect.grammar(), query.sql()).as_deref() {
            Ok([Statement::Query(query)]) => first_select(&query.body).cloned(),
            _ => None,
        };
        Self { words: words.collect(), select }
    }

    /// How rows with other `columns` compete with each other.
    pub fn rivalry(&self, columns: &[String]) -> Rivalry {
        let groups_by_all = |words: &[String]| {
            let list =
                Vec::from_iter(words.iter().take_while(|it| !matches!(&***it, ")" | "order")));
            columns.iter().all(|output| {
                self.origin(output).is_some_and(|(_, name)| list.contains(&&name.to_lowercase()))
            })
        };
        let (mut open, mut in_select_list, mut rivalry) = (Vec::new(), false, Rivalry::None);
        for (at, word) in self.words.iter().enumerate() {
            let rest = Vec::from_iter(self.words[at + 1..].iter().take(3).map(String::as_str));
            match (word.as_str(), &rest[..]) {
                // It notes whether this is a subquery that is made for each outer row.
                ("(", _) => open.push(
                    rest.starts_with(&["select"])
                        && (in_select_list || self.before(at) == "lateral"),
                ),
                (")", _) => _ = open.pop(),
                ("select" | "from", _) if open.is_empty() => in_select_list = word == "select",
                _ if open.contains(&true) => {}
                ("over", ["(", "partition", "by"]) | ("distinct", ["on", "(", ..])
                    if groups_by_all(&self.words[at + 3..]) => {}
                ("over" | "rollup" | "cube" | "recursive", _) | ("distinct", ["on", ..]) => {
                    return Rivalry::ForValues;
                }
                ("limit" | "offset" | "fetch", _) => rivalry = Rivalry::ForPlaces,
                _ => {}
            }
        }
        rivalry
    }

    /// The column of `table` that the query returns as `output`. What is behind a view, a CTE or a
    /// subquery is never traced.
    pub fn column(&self, table: &str, output: &str) -> Option<String> {
        let (qualifier, name) = self.origin(output)?;
        let (_, alias) =
            self.sources().into_iter().find(|(name, _)| *name == Some(table.to_lowercase()))?;
        (self.mentions(table) == 1 && qualifier.is_none_or(|qualifier| qualifier == alias))
            .then_some(name)
    }

    /// The tables and views that it reads, as far as they follow a `FROM` or a `JOIN`.
    pub fn tables(&self) -> Vec<TableName> {
        let is_cte = |name: &String| {
            self.words
                .windows(2)
                .any(|pair| matches!(&*pair[0], "with" | "recursive") && pair[1] == *name)
                || self
                    .words
                    .windows(3)
                    .any(|three| three[0] == *name && three[1] == "as" && three[2] == "(")
        };
        let (mut tables, mut has_select) = (Vec::new(), vec![false]);
        for (at, word) in self.words.iter().enumerate() {
            match &**word {
                "(" => has_select.push(false),
                ")" => _ = has_select.pop(),
                "select" => has_select.last_mut().into_iter().for_each(|has| *has = true),
                // Not as in `extract(year from t)` or `is distinct from`.
                "from" if has_select.last() != Some(&true) || self.before(at) == "distinct" => {}
                "from" | "join" => tables.extend(self.table_at(at + 1)),
                _ => {}
            }
        }
        tables.extend(
            self.sources()
                .into_iter()
                .filter_map(|(name, _)| Some(TableName { schema: None, name: name? })),
        );
        let mut seen = std::collections::HashSet::new();
        tables.retain(|table| !is_cte(&table.name) && seen.insert(table.name.clone()));
        tables
    }

    fn table_at(&self, at: usize) -> Option<TableName> {
        let (schema, name, next) = match &self.words[at..] {
            [schema, dot, name, rest @ ..] if dot == "." => {
                (Some(schema.clone()), name, rest.first())
            }
            [name, rest @ ..] => (None, name, rest.first()),
            [] => return None,
        };
        let is_table = !matches!(&**name, "(" | "lateral" | "only" | "dual")
            && next.is_none_or(|next| next != "(");
        is_table.then(|| TableName { schema, name: name.clone() })
    }

    /// Whether the query returns something for every row of `table`, and reads nothing else.
    pub fn is_all_of(&self, table: &str) -> bool {
        matches!(&self.sources()[..], [(Some(name), _)] if *name == table.to_lowercase())
            && self.words.iter().filter(|word| *word == "select").count() == 1
            && !self.words.iter().any(|word| word == "where" || word == "having")
    }

    /// The qualifier and the name of the column behind `output`, unless that is computed.
    fn origin(&self, output: &str) -> Option<(Option<String>, String)> {
        let items = self.select.as_ref().map_or(&[][..], |select| &select.projection);
        let is_it = |item: &&SelectItem| {
            column_name(item).is_some_and(|name| name.eq_ignore_ascii_case(output))
        };
        if let Some(SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. }) =
            items.iter().find(is_it)
        {
            return match expr {
                Expr::Identifier(name) => Some((None, name.value.clone())),
                Expr::CompoundIdentifier(path) => match &path[..] {
                    [.., table, name] => {
                        Some((Some(table.value.to_lowercase()), name.value.clone()))
                    }
                    _ => None,
                },
                _ => None,
            };
        }
        let starred = Vec::from_iter(items.iter().filter_map(|item| match item {
            SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), _) => {
                last_part(name)
            }
            _ => None,
        }));
        Some((<[_; 1]>::try_from(starred).ok().map(|[only]| only), output.to_owned()))
    }

    /// What the `FROM` reads: the name, if it is a table or a view, and the alias.
    fn sources(&self) -> Vec<(Option<String>, String)> {
        let from = self.select.iter().flat_map(|select| &select.from);
        let factors = from.flat_map(|first| {
            [&first.relation].into_iter().chain(first.joins.iter().map(|join| &join.relation))
        });
        let source = |factor: &TableFactor| match factor {
            TableFactor::Table { name, alias, args: None, .. }
                if alias.as_ref().is_none_or(|alias| alias.columns.is_empty()) =>
            {
                let alias = alias.as_ref().map(|alias| alias.name.value.to_lowercase());
                (last_part(name), alias.or(last_part(name)).unwrap_or_default())
            }
            _ => (None, String::new()),
        };
        factors.map(source).collect()
    }

    /// How often `table` stands where a table can.
    pub fn mentions(&self, table: &str) -> usize {
        let table = table.to_lowercase();
        let is_mention = |at: &usize| {
            self.words[*at] == table
                && self.words.get(at + 1).is_none_or(|next| next != ".")
                && matches!(self.before(*at), "from" | "join" | "only" | "," | "." | "(")
        };
        (0..self.words.len()).filter(is_mention).count()
    }

    fn before(&self, at: usize) -> &str {
        at.checked_sub(1).map_or("", |at| &self.words[at])
    }
}

fn last_part(name: &ObjectName) -> Option<String> {
    Some(name.0.last()?.as_ident()?.value.to_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(sql: &str) -> Lineage {
        Lineage::of(&Query::parse(sql, Dialect::Postgres).unwrap(), Dialect::Postgres)
    }

    #[test]
    fn rows_that_can_push_other_keys_out_are_not_local() {
        let is_local = |sql: &str| of(sql).rivalry(&["k".into()]) == Rivalry::None;
        for sql in [
            "select k, 'limit' from t where a order by b",
            "select k, sum(a) from t group by k",
            "select k, (select max(a) over () from u where u.k = t.k limit 1) from t",
            "select k from t, lateral (select a from u where u.k = t.k limit 3) x",
            "select distinct on (k) k, a from t order by k, a",
            "select c as k, abs(rank() over (partition by t.c order by a)) from t",
            "select * from (select k, rank() over (partition by k order by a) r from t) x where r < 9",
        ] {
            assert!(is_local(sql), "{sql}");
        }
        for sql in [
            "select k from t order by a limit 10",
            "select k from t fetch first 3 rows only",
            "select k from (select * from t limit 5) x",
            "with top as (select k from t limit 5) select k from top",
            "select k from t where k in (select k from u limit 5)",
            "select k, rank() over (order by k) from t",
            "select k, round(100 * a / sum(a) over ()) from t",
            "select k, rank() over (partition by a order by k) from t",
            "select k, rank() over w from t window w as (order by a)",
            "select distinct on (a) k from t",
        ] {
            assert!(!is_local(sql), "{sql}");
        }
    }

    #[test]
    fn the_tables_are_listed_without_ctes_and_functions() {
        let sql = "with w as (select * from shop.a), x as (select 1) select extract(year from at), (select 1 from b) \
        from w, c join d on 1 is distinct from e join x on true join unnest(f) g on true";
        assert_eq!(
            Vec::from_iter(of(sql).tables().iter().map(ToString::to_string)),
            ["shop.a", "b", "d", "c"]
        );
    }

    #[test]
    fn a_column_is_traced_only_to_the_table_that_it_surely_comes_from() {
        for (sql, main, other) in [
            ("select id from t", Some("id"), None),
            ("select * from shop.T", Some("id"), None),
            ("select x.code as id from t x join u on u.of = x.code", Some("code"), None),
            ("select u.of as id from t join u on u.of = t.code", None, Some("of")),
            ("select u.*, t.a from t, u", None, Some("id")),
            ("select id from a_view", None, None),
            ("with w as (select * from t) select id from w", None, None),
            ("select u.id from u join (select of from t) x on x.of = u.id", None, Some("id")),
            ("select id from t x (other, id)", None, None),
            ("select id, (select count(*) from u where u.of = t.id) from t", Some("id"), None),
            ("select id, (select count(*) from t where t.of = u.id) from u", None, Some("id")),
            ("select lower(id) as id from t", None, None),
            ("select id from (select lower(id) as id from t) x", None, None),
            ("select a.id from t a join t b on b.id = a.parent", None, None),
            ("select id from t where a > (select avg(a) from t)", None, None),
        ] {
            let lineage = of(sql);
            let traced = ["t", "u"].map(|table| lineage.column(table, "id"));
            assert_eq!(traced.each_ref().map(Option::as_deref), [main, other], "{sql}");
        }
    }
}
