//! Rows from an HTTP API: JSON or JSON Lines, page after page.
//!
//! A short list would have keys removed. So whatever may hide rows fails the read: a page that
//! fails or breaks off, one without the place that `rows` names, and pages that go in a circle.

mod document;
mod row;

use std::collections::HashSet;
use std::io::Read;

use jsonpath_rust::query::queryable::Queryable;
use serde_json::value::RawValue;
use tokio_util::sync::CancellationToken;
use url::Url;
use xxhash_rust::xxh3::xxh3_128;

use super::sink::Sink;
use crate::http::{Downloader, Shelf, Web, explain};
use crate::model::{Error, JsonInput, JsonPath, Next, Result, Rows, web_url, without_query};
use document::Node;
use row::Cutter;

const MOST_PAGES: usize = 1_000_000;
/// In a row. A server that offers a next page for ever is caught by this.
const MOST_EMPTY_PAGES: usize = 100;
/// Bytes that are read before any is parsed.
const BLOCK: usize = 512 * 1024;

/// It blocks. For the columns alone, it tries the first page.
pub(super) fn read(
    web: &Web,
    input: &JsonInput,
    mut sink: Sink,
    cancel: CancellationToken,
) -> Result<()> {
    let wanted = sink.begin(input.columns())?;
    let is_trial = wanted.is_none();
    let shelf = input.copies.as_ref().filter(|_| !is_trial);
    let shelf = shelf.map(|folder| Shelf::new(folder, &input.access));
    let accept = "application/json, application/x-ndjson, */*;q=0.1";
    let mut pager = Pager {
        input,
        downloader: Downloader { web, access: &input.access, accept, shelf, cancel },
        cutter: Cutter::new(input),
        rows: wanted.unwrap_or_else(|| Rows::new(input.fields.len() + 1, usize::MAX)),
        sink: Some(sink).filter(|_| !is_trial),
        count: 0,
        had_an_array: false,
    };
    let (mut next, mut met, mut empty) = (Some(input.first.clone()), HashSet::new(), 0);
    while let Some(url) = next.filter(|_| !is_trial || met.is_empty()) {
        let (number, before) = (met.len() + 1, pager.count);
        let place = || format!("page {number} ({})", without_query(&url));
        if !met.insert(xxh3_128(url.as_str().as_bytes())) {
            return Err(endless("the pages loop: it has been read before").within(place()));
        }
        next = pager.read_page(&url).map_err(|error| match error == Sink::unwanted() {
            true => error,
            false => error.within(place()),
        })?;
        empty = if pager.count == before { empty + 1 } else { 0 };
        if next.is_some() && (empty == MOST_EMPTY_PAGES || number == MOST_PAGES) {
            let what = if number == MOST_PAGES {
                format!("{number} pages")
            } else {
                format!("{empty} empty pages")
            };
            return Err(endless(&format!("the pages loop, or do not end after {what}")));
        }
    }
    pager.cutter.check()?;
    pager.downloader.shelf.into_iter().for_each(Shelf::tidy);
    Ok(())
}

fn endless(message: &str) -> Error {
    Error::permanent(message).help("check `next`, which has to find nothing on the last page")
}

struct Pager<'a> {
    input: &'a JsonInput,
    downloader: Downloader<'a>,
    cutter: Cutter<'a>,
    rows: Rows,
    /// `None` if no rows are wanted.
    sink: Option<Sink>,
    count: u64,
    had_an_array: bool,
}

impl Pager<'_> {
    /// Returns the next page, if there is one.
    fn read_page(&mut self, url: &Url) -> Result<Option<Url>> {
        let (input, mut download) = (self.input, self.downloader.get(url)?);
        let (mut lead, mut is_empty) = (None, true);
        documents(download.body(&|| {})?, |text| {
            let document = Node::new(text);
            rows_in(&document, &input.rows, &mut self.had_an_array)?
                .into_iter()
                .try_for_each(|row| self.add(row.text))?;
            if let Some(Next::Url(path) | Next::Token(path, _)) = &input.next {
                lead = lead_in(&document, path, input.next.as_ref())?;
            }
            is_empty = false;
            Ok(())
        })?;
        if is_empty && !download.may_be_empty {
            return Err(Error::passing("its answer is empty"));
        }
        self.flush()?;

        let next = match (&input.next, lead) {
            (Some(Next::Token(_, name)), Some(token)) => {
                Some(with_parameter(&input.first, name, &token).into())
            }
            (Some(Next::LinkHeader), _) => download.next.clone(),
            (_, lead) => lead,
        };
        let next =
            next.map(|next| input.access.admit(web_url(&next, Some(&download.url))?.as_str()));
        // The body of a last page stays the same when another comes to follow it.
        if next.is_some() || !matches!(input.next, Some(Next::LinkHeader)) {
            download.keep();
        }
        next.transpose().map_err(|error| error.after("the next page"))
    }

    fn add(&mut self, row: &str) -> Result<()> {
        self.count += 1;
        self.cutter.cut(row, &mut self.rows).map_err(|error| {
            Error::permanent(format!("row {} has text that is not Unicode: {error}", self.count))
        })?;
        if self.rows.is_full() { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        match &mut self.sink {
            Some(sink) => sink.blocking_send(&mut self.rows)?,
            None => drop(self.rows.take()),
        }
        Ok(())
    }
}

/// Calls `each` with every value in `body`: one for JSON, and one a line for JSON Lines.
fn documents(mut body: impl Read, mut each: impl FnMut(&str) -> Result<()>) -> Result<()> {
    let (mut buffer, mut lines_before) = (Vec::new(), 0);
    loop {
        // A value that is not whole yet is parsed again, each time that the buffer has doubled.
        let wanted = BLOCK.max(buffer.len());
        let has_ended =
            body.by_ref().take(wanted as u64).read_to_end(&mut buffer).map_err(explain)? < wanted;
        let whole_lines = memchr::memrchr(b'\n', &buffer).map_or(0, |at| at + 1);
        let usable = &buffer[..if has_ended { buffer.len() } else { whole_lines }];
        let mut values = serde_json::Deserializer::from_slice(usable).into_iter::<&RawValue>();
        for value in &mut values {
            match value {
                Ok(value) => each(value.get())?,
                Err(error) if error.is_eof() && !has_ended => break,
                Err(error) => return Err(not_json(&error, lines_before)),
            }
        }
        if has_ended {
            return Ok(());
        }
        let done = values.byte_offset();
        lines_before += memchr::memchr_iter(b'\n', &buffer[..done]).count();
        buffer.drain(..done);
    }
}

/// It may well be a gateway's page of apology.
fn not_json(error: &serde_json::Error, lines_before: usize) -> Error {
    let text = error.to_string();
    let cause = text.split(" at line ").next().unwrap_or_default();
    let (line, column) = (lines_before + error.line(), error.column());
    Error::passing(format!("its answer is not JSON: {cause} at line {line}, column {column}"))
}

/// If `path` leads to one array, the rows are its elements.
fn rows_in<'n, 'a>(
    document: &'n Node<'a>,
    path: &JsonPath,
    had_an_array: &mut bool,
) -> Result<Vec<&'n Node<'a>>> {
    let is_inside = !path.stem.segments.is_empty();
    let tells_of =
        |name| document.get(name).is_some_and(|it| !["null", "false", "[]"].contains(&it.text));
    let stem = match document.select(&path.stem)?.pop() {
        Some(stem)
            if stem.text == "null" && is_inside && !tells_of("errors") && !tells_of("error") =>
        {
            return Ok(Vec::new());
        }
        Some(stem) if stem.text.starts_with('[') => stem,
        Some(stem)
            if !*had_an_array && (stem.text.starts_with('{') || path.query.segments.is_empty()) =>
        {
            stem
        }
        _ => {
            let top = document
                .as_object()
                .map(|all| Vec::from_iter(all.into_iter().map(|(name, _)| name)).join(", "));
            let top = top.map_or("it is no object".into(), |names| {
                format!("at its top it has: {names:.400}")
            });
            let error = Error::passing(format!("its answer has no rows at {}", path.text));
            return Err(error.help(format!("check `rows`; {top}")));
        }
    };
    *had_an_array |= stem.text.starts_with('[');
    if !path.is_singular() {
        return document.select(&path.query);
    }
    let elements = stem.text.starts_with('[').then(|| stem.as_array()).flatten();
    Ok(elements.map_or_else(|| vec![stem], Vec::from_iter))
}

/// The URL or the token that leads to the next page.
fn lead_in(document: &Node<'_>, path: &JsonPath, next: Option<&Next>) -> Result<Option<String>> {
    let Some(found) = document.select(&path.query)?.pop() else { return Ok(None) };
    match (found.text, found.as_str(), next) {
        ("null" | "false" | "\"\"", ..) => Ok(None),
        (_, Some(text), Some(Next::Token(..))) => Ok(Some(text.to_owned())),
        (digits, None, Some(Next::Token(..))) if found.as_f64().is_some() => {
            Ok(Some(digits.to_owned()))
        }
        (_, Some(text), _) if text.contains(['/', '?', '.']) => Ok(Some(text.to_owned())),
        _ => Err(Error::permanent(format!("what `next` finds at {} is not a URL", path.text))
            .help(
                "for a cursor or a page number, name the parameter that takes it in `next_param`",
            )),
    }
}

fn with_parameter(url: &Url, name: &str, value: &str) -> Url {
    let mut next = url.clone();
    let others = url.query_pairs().filter(|(other, _)| other != name);
    next.query_pairs_mut().clear().extend_pairs(others).append_pair(name, value);
    next
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 12, ..crate::seeded() })]

        #[test]
        fn values_come_whole_wherever_a_block_ends(sizes in prop::collection::vec(0..BLOCK / 3, 1..6), gap in "\r?\n{1,2}") {
            let value = |size: &usize| format!("[\n{}12345]", "\"é\",\n".repeat(size / 2));
            let expected = Vec::from_iter(sizes.iter().map(value));
            let (text, mut found) = (expected.join(&gap), Vec::new());
            documents(text.as_bytes(), |value| { found.push(value.to_owned()); Ok(()) }).unwrap();
            prop_assert!(found == expected);
            let error = documents(&text.as_bytes()[..text.len() - 1], |_| Ok(())).unwrap_err();
            let last_line = format!("at line {},", text.lines().count());
            prop_assert!(error.message.contains(&last_line), "{error}");
        }
    }
}
