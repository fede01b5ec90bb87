//! Rows from a sitemap, or from all that an index of sitemaps leads to.

use std::cell::RefCell;
use std::collections::{HashSet, VecDeque};
use std::io::BufRead;

use quick_xml::Reader;
use quick_xml::escape::unescape;
use quick_xml::events::Event;
use tokio_util::sync::CancellationToken;
use url::Url;

use super::sink::Sink;
use crate::http::{Downloader, Web, explain};
use crate::model::{Error, Kind, Result, Rows, Sitemap, path_of, web_url, without_query};

/// Indexes within indexes.
const DEEPEST: usize = 5;
const MOST_FILES: usize = 200_000;
/// The most bytes in one tag or text, and how deep tags may nest.
const LARGEST_TOKEN: u64 = 1024 * 1024;
const MOST_NESTED: usize = 64;

/// What a file lists.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Listed {
    Page,
    Sitemap,
}

/// It blocks. For the columns alone, it tries the first file.
pub(super) fn read(
    web: &Web,
    sitemap: &Sitemap,
    mut sink: Sink,
    cancel: CancellationToken,
) -> Result<()> {
    let rows = sink.begin(Sitemap::COLUMNS.map(str::to_owned).into())?;
    let accept = "application/xml, text/xml, */*;q=0.1";
    let mut downloader = Downloader { web, access: &sitemap.access, accept, shelf: None, cancel };
    let place = |url: &Url| format!("sitemap {}", without_query(url));
    let Some(rows) = rows else {
        let trial =
            downloader.get(&sitemap.url).and_then(|mut it| parse(it.body(&|| {})?, |_, _| Ok(())));
        return trial.map_err(|error| error.within(place(&sitemap.url)));
    };
    let out = RefCell::new(Out { sink, rows });
    let (mut files, mut met) =
        (VecDeque::from([(sitemap.url.clone(), 0)]), HashSet::from([sitemap.url.clone()]));
    while let Some((url, depth)) = files.pop_front() {
        let outcome = downloader.get(&url).and_then(|mut download| {
            let (base, flush) = (download.url.clone(), || _ = out.borrow_mut().flush());
            parse(download.body(&flush)?, |listed, text| {
                let target = web_url(text, Some(&base).filter(|_| text.starts_with('/')));
                if listed == Listed::Page {
                    return out.borrow_mut().push(match &target {
                        Ok(page) => [Some(page.as_str()), Some(path_of(page)), None],
                        Err(_) => [Some(text), Some(text), None],
                    });
                }
                let gap = match target.and_then(|child| sitemap.access.admit(child.as_str())) {
                    Ok(child) if met.contains(&child) => return Ok(()),
                    Ok(_) if depth == DEEPEST => format!("is below more than {DEEPEST} indexes"),
                    Ok(_) if met.len() == MOST_FILES => format!("comes after {MOST_FILES} others"),
                    Ok(child) => {
                        met.insert(child.clone());
                        files.push_back((child, depth + 1));
                        return Ok(());
                    }
                    Err(error) => error.message,
                };
                out.borrow_mut().push([None, None, Some(&format!("sitemap {text:.200} {gap}"))])
            })
        });
        let mut out = out.borrow_mut();
        match outcome {
            Err(error) if error == Sink::unwanted() => return Err(error),
            Err(error) if depth == 0 => return Err(error.within(place(&url))),
            Err(error) => out.push([None, None, Some(&error.within(place(&url)).message)])?,
            Ok(()) => {}
        }
        out.flush()?;
    }
    Ok(())
}

struct Out {
    sink: Sink,
    rows: Rows,
}

impl Out {
    fn push(&mut self, cells: [Option<&str>; 3]) -> Result<()> {
        for cell in cells {
            self.rows.push(|out| {
                cell.inspect(|text| out.extend_from_slice(text.as_bytes()))
                    .map_or(Kind::Null, |_| Kind::Text)
            });
        }
        if self.rows.is_full() { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        self.sink.blocking_send(&mut self.rows)
    }
}

/// Calls `each` with every location in a file, of which there has to be one.
fn parse(mut file: impl BufRead, mut each: impl FnMut(Listed, &str) -> Result<()>) -> Result<()> {
    let mut count = 0;
    let each = |listed, text: &str| {
        count += 1;
        each(listed, text)
    };
    if file.fill_buf().map_err(explain)?.trim_ascii_start().starts_with(b"http") {
        parse_lines(file, each)?;
    } else {
        parse_xml(file, each)?;
    }
    if count == 0 { Err(Error::permanent("it lists no URL")) } else { Ok(()) }
}

fn parse_lines(file: impl BufRead, mut each: impl FnMut(Listed, &str) -> Result<()>) -> Result<()> {
    let (mut file, mut line) = (file.take(LARGEST_TOKEN), String::new());
    while file.read_line(&mut line).map_err(explain)? > 0 {
        if file.limit() == 0 {
            return Err(too_long());
        }
        line.split('\r')
            .map(str::trim)
            .filter(|it| !it.is_empty())
            .try_for_each(|it| each(Listed::Page, it))?;
        line.clear();
        file.set_limit(LARGEST_TOKEN);
    }
    Ok(())
}

fn parse_xml(file: impl BufRead, mut each: impl FnMut(Listed, &str) -> Result<()>) -> Result<()> {
    let mut reader = Reader::from_reader(file.take(LARGEST_TOKEN));
    // Many sitemaps leave the `&` of a query as it is.
    reader.config_mut().allow_dangling_amp = true;
    let (mut buffer, mut depth, mut listed, mut location) = (Vec::new(), 0, None, None::<String>);
    // That of the entry's own tag. An extension, such as that for images, has another.
    let mut prefix = String::new();
    loop {
        buffer.clear();
        reader.get_mut().set_limit(LARGEST_TOKEN);
        let event = reader.read_event_into(&mut buffer);
        if reader.get_ref().limit() == 0
            || location.as_ref().is_some_and(|it| it.len() as u64 > LARGEST_TOKEN)
        {
            return Err(too_long());
        }
        let event = event.map_err(|error| match error {
            quick_xml::Error::Io(error) => explain(error),
            other => Error::permanent(format!(
                "it is not XML, at byte {}: {other}",
                reader.error_position()
            )),
        })?;
        match (event, &mut location) {
            (Event::Start(tag) | Event::Empty(tag), _)
                if depth == 0 && kind_of(tag.local_name().into_inner()).is_none() =>
            {
                return Err(Error::permanent(format!(
                    "it is no sitemap: it begins with <{:.40}>",
                    tag.name().into_inner()
                )));
            }
            (Event::Start(_), _) if depth == MOST_NESTED => {
                return Err(Error::permanent("its tags nest too deeply"));
            }
            (Event::Start(tag), _) => {
                depth += 1;
                let (own, name) = (
                    tag.name().prefix().map_or("", |it| it.into_inner()),
                    tag.local_name().into_inner(),
                );
                match depth {
                    1 => listed = kind_of(name),
                    2 => own.clone_into(&mut prefix),
                    3 if name == "loc" && own == prefix => location = Some(String::new()),
                    _ => {}
                }
            }
            (Event::End(_), _) => {
                if let Some((listed, text)) = listed.zip(location.take_if(|_| depth == 3)) {
                    each(listed, text.trim())?;
                }
                depth -= 1;
            }
            (Event::Text(text), Some(location)) => location.push_str(&text),
            (Event::CData(text), Some(location)) => location.push_str(&text),
            (Event::GeneralRef(name), Some(location)) => {
                let written = format!("&{};", &*name);
                location.push_str(unescape(&written).as_deref().unwrap_or(&written));
            }
            (Event::Eof, _) if depth > 0 => {
                return Err(Error::passing("it breaks off before its end"));
            }
            (Event::Eof, _) => return Ok(()),
            _ => {}
        }
    }
}

fn kind_of(root: &str) -> Option<Listed> {
    match root {
        "urlset" => Some(Listed::Page),
        "sitemapindex" => Some(Listed::Sitemap),
        _ => None,
    }
}

fn too_long() -> Error {
    Error::permanent("it has a tag or a text of over 1 MiB")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn locations(file: &str) -> Result<Vec<String>> {
        let mut all = Vec::new();
        parse(file.as_bytes(), |_, text| {
            all.push(text.to_owned());
            Ok(())
        })
        .map(|()| all)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_location_is_read_however_it_is_written(
            urls in prop::collection::vec("http://a/[aé&'=?]{0,6}", 1..4), form in 0..4, space in "[ \r\n\t]{0,2}", prefix in "(s:)?",
        ) {
            let entry = |url: &String| {
                let written = match form {
                    0 => quick_xml::escape::escape(url).into(),
                    1 => format!("<![CDATA[{space}{url}]]>"),
                    2 => url.chars().map(|letter| format!("&#{};", u32::from(letter))).collect(),
                    _ => url.clone(),
                };
                format!("<{prefix}url><i:loc>x</i:loc><i:image><loc>y</loc></i:image><lastmod/>{space}<{prefix}loc>{space}{written}{space}</{prefix}loc></{prefix}url>")
            };
            let file = format!("{space}<?xml version='1.0'?><!-- a --><{prefix}urlset>{}</{prefix}urlset>", String::from_iter(urls.iter().map(entry)));
            prop_assert_eq!(locations(&file), Ok(urls.clone()));
            prop_assert!(locations(&file[..file.rfind('<').unwrap()]).is_err());
            prop_assert_eq!(locations(&urls.join(&format!("{space}\n"))), Ok(urls));
        }
    }
}
