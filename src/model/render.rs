//! From a row to an entry.

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime};

use super::{
    Cell, Entries, Error, Input, Job, KeyType, Kind, Result, Row, Template, UrlTemplate, Words,
    closest, json, tagging, url_tag, words,
};

/// Far above any real key, and it keeps a batch of keys short.
const LONGEST_KEY: usize = 16 * 1024;
/// Redis refuses more.
const LARGEST_VALUE: usize = 512 * 1024 * 1024;

/// A job's templates, bound to the columns of its query.
#[derive(Debug)]
pub struct Renderer {
    /// `None` where the URL is the key.
    key: Option<Bound>,
    url: Option<(UrlTemplate, Bound)>,
    value: Value,
    score: Option<usize>,
    tags: Vec<Bound>,
}

#[derive(Debug)]
enum Value {
    /// A JSON object. Each label is all the JSON between the previous value and its own.
    Object(Vec<Labelled>),
    /// A hash's fields. Each label is a name.
    Fields(Vec<Labelled>),
    /// The same, framed in the first column.
    Pairs,
    Text(Bound),
    /// Its place is the body's, once that has been fetched.
    Url,
    /// An array's element: the column's JSON for a bare `{column}`, else a JSON string.
    Element(Bound),
}

/// A column, and the bytes that go before it.
#[derive(Debug)]
struct Labelled {
    label: Vec<u8>,
    column: usize,
}

/// A template with column numbers in place of names.
#[derive(Debug)]
struct Bound {
    holes: Vec<Labelled>,
    tail: Vec<u8>,
}

/// A setting of a job that does not fit the columns of its query.
#[derive(Debug)]
pub struct Mismatch {
    pub setting: &'static str,
    pub error: Error,
}

impl Renderer {
    /// Fails with every mismatch, of which there is at least one.
    pub fn bind(job: &Job, columns: &[String]) -> Result<Self, Vec<Mismatch>> {
        let lack = match job.input {
            Input::Sitemap(_) => "is neither {url} nor {path}",
            _ => "the query does not return",
        };
        let mut binder = Binder { columns, lack, mismatches: Vec::new() };
        let key = job.has_cache().then(|| binder.template("key", &job.key));
        let url = job
            .pages
            .as_ref()
            .map(|pages| (pages.url.clone(), binder.template("url", &pages.url.plain())));
        let is_json = matches!(job.input, Input::Json(_));
        let score = job.score.as_ref().map(|name| binder.column("score", name, name));
        let tags = job.tags.iter().map(|tag| binder.template("tags", tag)).collect();
        let value = match (&job.value, job.key_type) {
            _ if url.is_some() => Value::Url,
            (None, KeyType::Hash) if is_json => Value::Pairs,
            (Some(template), KeyType::Array) => Value::Element(binder.template("value", template)),
            (Some(template), _) => Value::Text(binder.template("value", template)),
            (None, _) if job.filter.is_some() || is_json => Value::Text(Bound {
                holes: vec![Labelled { label: Vec::new(), column: 0 }],
                tail: Vec::new(),
            }),
            (None, KeyType::Hash) => Value::Fields(binder.all_but(&job.omit)),
            (None, _) => Value::Object(json_labels(binder.all_but(&job.omit))),
        };
        if binder.mismatches.is_empty() {
            Ok(Self { key, url, value, score, tags })
        } else {
            Err(binder.mismatches)
        }
    }

    /// Adds what `row` stands for to `out`: a whole entry, or for a collection its key and one
    /// member. Returns `false`, and adds nothing, if a NULL makes the row one to skip or its key
    /// is not `wanted`.
    #[inline]
    pub fn render(
        &self,
        row: Row<'_>,
        wanted: impl FnOnce(&[u8]) -> bool,
        out: &mut Entries,
    ) -> Result<bool> {
        let added = self.write_entry(row, wanted, out)?;
        for template in self.tags.iter().filter(|_| added) {
            let (mut tag, mut pair) = (Vec::new(), Vec::new());
            if template.write(row, &mut tag) {
                tagging::join(&tag, out.get(out.len() - 1).key(), &mut pair);
                out.tags.push(&pair);
            }
        }
        if let (true, Some(_), Some(_)) = (added, &self.key, &self.url) {
            let (entry, mut pair) = (out.get(out.len() - 1), Vec::new());
            tagging::join(&url_tag(entry.part(0)), entry.key(), &mut pair);
            out.tags.push(&pair);
        }
        Ok(added)
    }

    /// Appends the key of `row` to `out`. Returns `false` if it has a NULL.
    #[inline]
    pub fn render_key(&self, row: Row<'_>, out: &mut Vec<u8>) -> bool {
        match &self.key {
            Some(key) => key.write(row, out),
            None => self.render_url(row, out),
        }
    }

    /// Likewise its URL.
    pub fn render_url(&self, row: Row<'_>, out: &mut Vec<u8>) -> bool {
        let Some((template, bound)) = &self.url else { return false };
        let cells = bound.holes.iter().map(|hole| row.cell(hole.column));
        template.write(cells.map(|cell| (cell.kind != Kind::Null).then_some(cell.bytes)), out)
    }

    /// Appends a filter's item for `row` to `out`, framed, and returns it; unless it has a NULL.
    #[inline]
    pub fn render_item<'a>(&self, row: Row<'_>, out: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        let Value::Text(item) = &self.value else { return None };
        words::frame_with(out, |out| item.write(row, out))
    }

    #[inline]
    fn write_entry(
        &self,
        row: Row<'_>,
        wanted: impl FnOnce(&[u8]) -> bool,
        out: &mut Entries,
    ) -> Result<bool> {
        out.try_push(|words| {
            let key = words.len();
            if !words.write(|out| self.render_key(row, out)) || !wanted(words.get(key)) {
                return Ok(false);
            }
            if words.get(key).len() > LONGEST_KEY {
                let start = String::from_utf8_lossy(&words.get(key)[..60]);
                return Err(Error::permanent(format!("key `{start}…` is longer than 16 KiB"))
                    .help("make the key from shorter columns"));
            }
            self.write_parts(row, words).map_err(|error| {
                error.within(format_args!("key `{}`", String::from_utf8_lossy(words.get(key))))
            })
        })
    }

    #[inline]
    fn write_parts(&self, row: Row<'_>, words: &mut Words) -> Result<bool> {
        let first = words.len();
        if let Some(column) = self.score {
            let Some(score) = score(row.cell(column))? else { return Ok(false) };
            words.write(|out| json::write_float(score, out));
        }
        let whole = self.write_value(row, words);
        Self::check_size(words.size_of(first..words.len()))?;
        Ok(whole)
    }

    /// Refuses a value of `size` bytes that no cache would take.
    pub fn check_size(size: usize) -> Result<()> {
        if size > LARGEST_VALUE {
            return Err(Error::permanent("the value is larger than 512 MiB")
                .help("spread its rows over several keys"));
        }
        Ok(())
    }

    /// Whether the job's hashes can have a field of this name.
    pub(super) fn has_field(&self, name: &[u8]) -> bool {
        match &self.value {
            Value::Fields(fields) => fields.iter().any(|field| field.label == name),
            other => matches!(other, Value::Pairs),
        }
    }

    #[inline]
    fn write_value(&self, row: Row<'_>, words: &mut Words) -> bool {
        match &self.value {
            Value::Url => self.key.is_none() || words.write(|out| self.render_url(row, out)),
            Value::Pairs => {
                words::unframe(row.cell(0).bytes).map(|word| words.push(word)).count() > 0
            }
            Value::Object(fields) => words.write(|out| {
                for field in fields {
                    out.extend_from_slice(&field.label);
                    json::write_cell(row.cell(field.column), out);
                }
                out.push(b'}');
                true
            }),
            Value::Fields(fields) => {
                let before = words.len();
                for field in fields {
                    let cell = row.cell(field.column);
                    if cell.kind != Kind::Null {
                        words.push(&field.label);
                        words.push(cell.bytes);
                    }
                }
                // Redis has no empty hash.
                words.len() > before
            }
            Value::Text(template) => words.write(|out| template.write(row, out)),
            Value::Element(template) => words.write(|out| template.write_json(row, out)),
        }
    }
}

impl Bound {
    /// Returns `false` at a NULL.
    #[inline]
    fn write(&self, row: Row<'_>, out: &mut Vec<u8>) -> bool {
        for hole in &self.holes {
            let cell = row.cell(hole.column);
            if cell.kind == Kind::Null {
                return false;
            }
            out.extend_from_slice(&hole.label);
            out.extend_from_slice(cell.bytes);
        }
        out.extend_from_slice(&self.tail);
        true
    }

    fn write_json(&self, row: Row<'_>, out: &mut Vec<u8>) -> bool {
        if let [only] = self.holes.as_slice()
            && only.label.is_empty()
            && self.tail.is_empty()
        {
            let cell = row.cell(only.column);
            json::write_cell(cell, out);
            return cell.kind != Kind::Null;
        }
        let mut text = Vec::new();
        let whole = self.write(row, &mut text);
        let binary = self.holes.iter().any(|hole| row.cell(hole.column).kind == Kind::Bytes);
        let kind = if binary { Kind::Bytes } else { Kind::Text };
        json::write_cell(Cell { kind, bytes: &text }, out);
        whole
    }
}

/// A number is itself, and a date or a time is its seconds since 1970, taken as UTC.
fn score(cell: Cell<'_>) -> Result<Option<f64>> {
    if cell.kind == Kind::Null {
        return Ok(None);
    }
    let text = String::from_utf8_lossy(cell.bytes);
    let seconds = || {
        let time = DateTime::parse_from_rfc3339(&text)
            .map(|time| time.naive_utc())
            .or_else(|_| text.replacen(' ', "T", 1).parse::<NaiveDateTime>())
            .or_else(|_| text.parse::<NaiveDate>().map(|date| date.and_time(NaiveTime::MIN)));
        Some(time.ok()?.and_utc().timestamp_micros() as f64 / 1e6)
    };
    match text.parse::<f64>().ok().or_else(seconds) {
        // Adding zero turns -0 into 0, as Redis does.
        Some(score) if !score.is_nan() => Ok(Some(score + 0.0)),
        _ => {
            Err(Error::permanent(format!("the score `{text:.60}` is neither a number nor a time"))
                .help("turn it into a number or NULL in the query"))
        }
    }
}

fn json_labels(mut fields: Vec<Labelled>) -> Vec<Labelled> {
    for (index, field) in fields.iter_mut().enumerate() {
        let name = std::mem::replace(&mut field.label, vec![if index == 0 { b'{' } else { b',' }]);
        json::write_text(&name, &mut field.label);
        field.label.push(b':');
    }
    fields
}

/// The columns called `name`. Databases fold case differently, so that counts only in a tie.
pub fn columns_named(columns: &[String], name: &str) -> Vec<usize> {
    let exact = columns.iter().any(|column| column == name);
    let fits = |column: &str| column == name || !exact && column.eq_ignore_ascii_case(name);
    (0..columns.len()).filter(|&index| fits(&columns[index])).collect()
}

/// Looks names up among a query's columns, and goes on after a mismatch to find the others.
struct Binder<'a> {
    columns: &'a [String],
    /// How to say that a name is not among them.
    lack: &'static str,
    mismatches: Vec<Mismatch>,
}

impl Binder<'_> {
    fn column(&mut self, setting: &'static str, name: &str, written: &str) -> usize {
        match columns_named(self.columns, name).as_slice() {
            &[column] => return column,
            [] => self.missing(setting, name, written),
            _ => self.repeated(name),
        }
        0
    }

    fn template(&mut self, setting: &'static str, template: &Template) -> Bound {
        let mut literals = template.literals().iter().map(|text| text.clone().into_bytes());
        let holes = template.columns().iter().zip(literals.by_ref()).map(|(name, label)| {
            Labelled { label, column: self.column(setting, name, &format!("{{{name}}}")) }
        });
        Bound { holes: holes.collect(), tail: literals.next().unwrap_or_default() }
    }

    /// Every column that is not omitted, labelled with its name.
    fn all_but(&mut self, omit: &[String]) -> Vec<Labelled> {
        let mut kept: Vec<usize> = (0..self.columns.len()).collect();
        for name in omit {
            let omitted = columns_named(self.columns, name);
            if omitted.is_empty() {
                self.missing("omit", name, &format!("`{name}`"));
            }
            kept.retain(|column| !omitted.contains(column));
        }
        if kept.is_empty() {
            let error = Error::permanent("no column is left for the value").help("omit fewer");
            self.mismatches.push(Mismatch { setting: "omit", error });
        }
        let (columns, mut seen) = (self.columns, hashbrown::HashSet::new());
        for &column in &kept {
            if !seen.insert(&columns[column]) {
                self.repeated(&columns[column]);
            }
        }
        let label =
            |column: usize| Labelled { label: columns[column].clone().into_bytes(), column };
        kept.into_iter().map(label).collect()
    }

    fn missing(&mut self, setting: &'static str, name: &str, written: &str) {
        let all = format!("its columns are {}", self.columns.join(", "));
        let help = match closest(name, self.columns.iter().map(String::as_str)) {
            Some(column) => format!("did you mean `{column}`? {all}"),
            None if name.contains('"') => format!("a literal brace is doubled, as {{{{; {all}"),
            None => all,
        };
        let message = format!("{setting} uses {written}, which {}", self.lack);
        self.mismatches.push(Mismatch { setting, error: Error::permanent(message).help(help) });
    }

    fn repeated(&mut self, name: &str) {
        let error = Error::permanent(format!("the query returns several columns named `{name}`"))
            .help("give each its own name with AS");
        if self.mismatches.iter().all(|known| known.error != error) {
            self.mismatches.push(Mismatch { setting: "query", error });
        }
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::model::{Expiry, Rows, Schedule};

    /// A cell, and the JSON that it stands for.
    fn cell() -> impl Strategy<Value = (Kind, Vec<u8>, serde_json::Value)> {
        prop_oneof![
            Just((Kind::Null, Vec::new(), json!(null))),
            any::<i64>().prop_map(|number| (Kind::Json, number.to_string().into(), json!(number))),
            "(?s).{0,6}|null".prop_map(|text| (Kind::Text, text.clone().into(), json!(text))),
            vec(any::<u8>(), 0..6).prop_map(|bytes| (
                Kind::Bytes,
                bytes.clone(),
                json!(BASE64_STANDARD.encode(bytes))
            )),
        ]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_row_reads_back_from_its_object_and_its_hash(row in btree_map("[a\"\\\\\n{é]{1,3}", cell(), 1..6)) {
            let (columns, mut rows) = (Vec::from_iter(row.keys().cloned()), Rows::new(row.len(), 1));
            for (kind, bytes, _) in row.values() {
                rows.push(|out| {
                    out.extend(bytes);
                    *kind
                });
            }
            let parts = |key_type| {
                let (job, mut entries) = (Job { key_type, ..Job::example(Schedule::AsNeeded, Expiry::Never) }, Entries::default());
                Renderer::bind(&job, &columns).unwrap().render(rows.iter().next().unwrap(), |_| true, &mut entries).unwrap();
                Vec::from_iter(entries.iter().flat_map(|entry| entry.parts()).map(Vec::from))
            };
            let object = serde_json::Value::from_iter(row.iter().map(|(name, cell)| (name.clone(), cell.2.clone())));
            prop_assert_eq!(serde_json::from_slice::<serde_json::Value>(&parts(KeyType::String)[0]).unwrap(), object);
            let fields = row.iter().filter(|(_, cell)| cell.0 != Kind::Null);
            let fields = Vec::from_iter(fields.flat_map(|(name, cell)| [name.as_bytes(), &cell.1]));
            prop_assert_eq!(parts(KeyType::Hash), fields);
        }
    }
}
