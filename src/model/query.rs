//! A job's SQL, and what can be told of it without a database.
//!
//! The database alone decides whether SQL is valid. Where the parser here does not follow a query,
//! the query is accepted and nothing is known about it.

use sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Select, SelectItem, SetExpr, Statement,
};
use sqlparser::dialect::{self, MySqlDialect, PostgreSqlDialect, SQLiteDialect};
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Location, Token, Tokenizer};

use super::{Error, KeyType, Result};

/// Functions whose result MariaDB and SQLite call text although it is JSON.
const JSON_FUNCTIONS: [&str; 9] = [
    "json",
    "json_array",
    "json_arrayagg",
    "json_compact",
    "json_group_array",
    "json_group_object",
    "json_object",
    "json_objectagg",
    "json_query",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Postgres,
    Mysql,
    Sqlite,
}

impl Dialect {
    /// `name` as an identifier.
    pub fn quote(self, name: &str) -> String {
        let quote = if self == Self::Postgres { "\"" } else { "`" };
        format!("{quote}{}{quote}", name.replace(quote, &quote.repeat(2)))
    }

    pub(super) fn grammar(self) -> &'static dyn dialect::Dialect {
        match self {
            Self::Postgres => &PostgreSqlDialect {},
            Self::Mysql => &MySqlDialect {},
            Self::Sqlite => &SQLiteDialect {},
        }
    }
}

/// One statement, without its final semicolon, so that it can stand inside another.
#[derive(Clone, Debug)]
pub struct Query {
    sql: String,
    columns: Option<Vec<String>>,
    json_columns: Vec<String>,
    form: Form,
}

/// What the parser made of a statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Unordered,
    Ordered,
    /// Such as `SHOW` or `CALL`.
    NoQuery,
    Unknown,
}

impl Query {
    pub fn parse(text: &str, dialect: Dialect) -> Result<Self> {
        let dialect = dialect.grammar();
        let sql = only_statement(text, dialect)?.trim();
        if sql.is_empty() {
            return Err(Error::permanent("is empty").help("write a SELECT"));
        }
        let statements = Parser::parse_sql(dialect, sql).unwrap_or_default();
        let items = match statements.first() {
            Some(Statement::Query(query)) => select_list(&query.body),
            Some(
                Statement::Insert(_)
                | Statement::Update(_)
                | Statement::Delete(_)
                | Statement::Truncate(_)
                | Statement::Drop { .. },
            ) => {
                return Err(Error::permanent("would change the database")
                    .help("sources are read-only; write a SELECT"));
            }
            _ => &[],
        };
        let form = match statements.first() {
            Some(Statement::Query(query)) if query.order_by.is_some() => Form::Ordered,
            Some(Statement::Query(_)) => Form::Unordered,
            Some(_) => Form::NoQuery,
            None => Form::Unknown,
        };
        let columns: Option<Vec<_>> = items.iter().map(column_name).collect();
        Ok(Self {
            sql: sql.to_owned(),
            form,
            columns: columns.filter(|columns| !columns.is_empty()),
            json_columns: items.iter().filter(|item| is_json(item)).flat_map(column_name).collect(),
        })
    }

    /// May end in a `--` comment: put a line break after it.
    pub fn sql(&self) -> &str {
        &self.sql
    }

    /// The columns, if the select list names each. Their case may differ from the database's.
    pub fn columns(&self) -> Option<&[String]> {
        self.columns.as_deref()
    }

    /// Whether it can stand in the `FROM` of another query.
    pub fn can_nest(&self) -> bool {
        self.form != Form::NoQuery
    }

    /// Whether it still gives a key of this type the same value there. MySQL and MariaDB drop the
    /// `ORDER BY` of a derived table.
    pub fn can_narrow(&self, dialect: Dialect, key_type: KeyType) -> bool {
        self.can_nest()
            && !(dialect == Dialect::Mysql && key_type.is_ordered() && self.form != Form::Unordered)
    }

    /// Whether `column` is the result of a function that makes JSON.
    pub fn makes_json(&self, column: &str) -> bool {
        self.json_columns.iter().any(|name| name.eq_ignore_ascii_case(column))
    }
}

fn only_statement<'a>(text: &'a str, dialect: &dyn dialect::Dialect) -> Result<&'a str> {
    let Ok(tokens) = Tokenizer::new(dialect, text).tokenize_with_location() else {
        return Ok(text.trim_end().trim_end_matches(';'));
    };
    let mut rest = tokens.iter().skip_while(|token| token.token != Token::SemiColon);
    let Some(end) = rest.next().map(|semicolon| semicolon.span.start) else { return Ok(text) };
    if rest.any(|token| !matches!(token.token, Token::Whitespace(_) | Token::SemiColon)) {
        return Err(Error::permanent("holds more than one statement").help("keep one SELECT"));
    }
    Ok(&text[..offset(text, end)])
}

/// `sql` with what `fill` has for the token right after a `:`, in place of both.
pub fn with_variables(
    sql: &str,
    dialect: Dialect,
    fill: impl Fn(&Token) -> Option<String>,
) -> String {
    let tokens =
        Tokenizer::new(dialect.grammar(), sql).tokenize_with_location().unwrap_or_default();
    let (mut out, mut copied) = (String::new(), 0);
    for pair in tokens.windows(2).filter(|pair| pair[0].token == Token::Colon) {
        if let Some(text) = fill(&pair[1].token) {
            out.extend([&sql[copied..offset(sql, pair[0].span.start)], &text]);
            copied = offset(sql, pair[1].span.end);
        }
    }
    out + &sql[copied..]
}

/// The byte at `location` in `text`. The tokenizer counts lines and characters, both from 1.
pub(super) fn offset(text: &str, Location { line, column }: Location) -> usize {
    let line: usize = text.split_inclusive('\n').take(line as usize - 1).map(str::len).sum();
    line + text[line..].chars().take(column as usize - 1).map(char::len_utf8).sum::<usize>()
}

fn select_list(body: &SetExpr) -> &[SelectItem] {
    first_select(body).map_or(&[], |select| &select.projection)
}

pub(super) fn first_select(body: &SetExpr) -> Option<&Select> {
    match body {
        SetExpr::Select(select) => Some(select),
        SetExpr::Query(query) => first_select(&query.body),
        SetExpr::SetOperation { left, .. } => first_select(left),
        _ => None,
    }
}

pub(super) fn column_name(item: &SelectItem) -> Option<String> {
    let name = match item {
        SelectItem::ExprWithAlias { alias, .. } => alias,
        SelectItem::UnnamedExpr(Expr::Identifier(name)) => name,
        SelectItem::UnnamedExpr(Expr::CompoundIdentifier(path)) => path.last()?,
        _ => return None,
    };
    // SQLite names a selected `rowid` after the table's primary key.
    (!name.value.eq_ignore_ascii_case("rowid")).then(|| name.value.clone())
}

fn is_json(item: &SelectItem) -> bool {
    matches!(item, SelectItem::ExprWithAlias { expr, .. } if makes_json(expr))
}

fn makes_json(expr: &Expr) -> bool {
    match expr {
        Expr::Nested(inner) => makes_json(inner),
        Expr::Subquery(query) => matches!(
            select_list(&query.body),
            [SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. }] if makes_json(expr)
        ),
        Expr::Function(function) => {
            match (function.name.to_string().to_lowercase().as_str(), &function.args) {
                ("coalesce" | "ifnull", FunctionArguments::List(list)) => matches!(
                    list.args.first(),
                    Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(first))) if makes_json(first)
                ),
                (name, _) => JSON_FUNCTIONS.contains(&name),
            }
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn columns_are_known_only_where_each_is_named() {
        let columns =
            |sql| Query::parse(sql, Dialect::Postgres).unwrap().columns().map(|all| all.join(" "));
        let union =
            r#"with w as (select 1 as z) (select p.id, 1 + 1 as "Two" from p) union select 1, 2"#;
        assert_eq!(columns(union).unwrap(), "id Two");
        for unknown in ["select id, * from p", "select id, count(x) from p", "table p", "selct id"]
        {
            assert_eq!(columns(unknown), None, "{unknown}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_the_final_semicolon_goes(
            inside in "[a;é漢\n\r\t -]{0,8}",
            after in "( |\n|;|-- a;\n|/\\*;\\*/){0,4}",
            dialect in prop::sample::select(&[Dialect::Postgres, Dialect::Mysql, Dialect::Sqlite]),
        ) {
            let sql = format!("select '{inside}' /*{inside}*/ as a");
            let query = Query::parse(&format!("{sql};{after}"), dialect).unwrap();
            prop_assert_eq!(query.sql(), &sql);
            let two = format!("{sql};{after}{sql}");
            prop_assert!(Query::parse(&two, dialect).is_err());
        }
    }
}
