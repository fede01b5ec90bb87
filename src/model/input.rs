//! What a job reads from its source.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use jsonpath_rust::parser::model::{JpQuery, Segment, Selector};
use url::Url;

use super::{Access, Error, Query};

#[derive(Clone, Debug)]
pub enum Input {
    Sql(Query),
    Json(Arc<JsonInput>),
    Sitemap(Arc<Sitemap>),
}

impl Input {
    pub fn query(&self) -> Option<&Query> {
        if let Self::Sql(query) = self { Some(query) } else { None }
    }

    /// The setting that messages about it point to.
    pub fn setting(&self) -> &'static str {
        match self {
            Self::Sql(_) => "query",
            Self::Json(_) => "path",
            Self::Sitemap(_) => "sitemap",
        }
    }

    /// The columns of its rows, if they are known without asking.
    pub fn columns(&self) -> Option<Vec<String>> {
        match self {
            Self::Sql(query) => query.columns().map(<[_]>::to_vec),
            Self::Json(json) => Some(json.columns()),
            Self::Sitemap(_) => Some(Sitemap::COLUMNS.map(str::to_owned).into()),
        }
    }

    /// Changes with whatever decides which rows there are.
    pub fn identity(&self) -> String {
        match self {
            Self::Sql(query) => query.sql().to_owned(),
            Self::Json(json) => format!("{} {} {:?}", json.first, json.rows.text, json.next),
            Self::Sitemap(sitemap) => sitemap.url.to_string(),
        }
    }

    /// The same, for a read that is to leave nothing on disk.
    #[must_use]
    pub fn without_copies(&self) -> Self {
        match self {
            Self::Json(json) => {
                Self::Json(JsonInput { copies: None, ..JsonInput::clone(json) }.into())
            }
            other => other.clone(),
        }
    }
}

/// Rows of JSON need not be alike. So their columns are the `whole` row, and then the `fields`.
#[derive(Clone, Debug)]
pub struct JsonInput {
    pub first: Url,
    pub access: Access,
    pub rows: JsonPath,
    pub next: Option<Next>,
    pub whole: Whole,
    pub omit: Vec<String>,
    pub fields: Vec<Field>,
    /// The folder for pages that a conditional request may find unchanged.
    pub copies: Option<PathBuf>,
}

impl JsonInput {
    pub fn columns(&self) -> Vec<String> {
        [String::new()].into_iter().chain(self.fields.iter().map(|it| it.name.clone())).collect()
    }
}

/// What the first column holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Whole {
    Nothing,
    Json,
    /// The names and the values of a hash, each framed.
    Pairs,
    FirstField,
}

/// One that the job's templates name.
#[derive(Clone, Debug)]
pub struct Field {
    pub name: String,
    /// If no row at all has it, that is a mistake in the job or in the source.
    pub is_needed: bool,
}

/// How a page leads to the next.
#[derive(Clone, Debug)]
pub enum Next {
    LinkHeader,
    Url(JsonPath),
    /// The value goes into this parameter of the first page's URL.
    Token(JsonPath, String),
}

#[derive(Clone, Debug)]
pub struct JsonPath {
    pub text: String,
    pub query: JpQuery,
    /// Its start, as far as that leads to one place.
    pub stem: JpQuery,
}

impl JsonPath {
    pub fn root() -> Self {
        Self { text: "$".into(), query: JpQuery::new(Vec::new()), stem: JpQuery::new(Vec::new()) }
    }

    pub fn is_singular(&self) -> bool {
        self.stem.segments.len() == self.query.segments.len()
    }
}

impl FromStr for JsonPath {
    type Err = Error;

    fn from_str(typed: &str) -> Result<Self, Error> {
        let text = match typed.trim() {
            whole if whole.starts_with('$') => whole.to_owned(),
            rest if rest.starts_with(['.', '[']) => format!("${rest}"),
            rest => format!("$.{rest}"),
        };
        let query = jsonpath_rust::parser::parse_json_path(&text).map_err(|_| {
            Error::permanent("is not a JSONPath")
                .help("write it as in \"$.data.items\", or \"$['odd-name']\"")
        })?;
        let leads_to_one = |segment: &&Segment| {
            matches!(segment, Segment::Selector(Selector::Name(_) | Selector::Index(_)))
        };
        let stem = JpQuery::new(query.segments.iter().take_while(leads_to_one).cloned().collect());
        Ok(Self { text, query, stem })
    }
}

#[derive(Clone, Debug)]
pub struct Sitemap {
    pub url: Url,
    pub access: Access,
}

impl Sitemap {
    pub const COLUMNS: [&str; 3] = ["url", "path", "gap"];
    /// A row with this column stands for a file that could not be read, and says why.
    pub const GAP: usize = 2;
}
