//! A document that a blocking thread reads while it arrives.
//!
//! It goes through a file. So a slow reader costs no memory, does not make the server give up,
//! and does not hold a permit of a host whose pages are waiting for one.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};

use reqwest::header::{ACCEPT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderValue, LOCATION};
use reqwest::{Method, StatusCode};
use tokio::runtime::Handle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::body::{check_encoding, explain, gunzip, limited};
use super::shelf::{Copy, Label, Shelf};
use super::web::{Answer, Ask, Web, refusal};
use crate::model::{Access, Error, Result, host_of, web_url};

const MOST_REDIRECTS: usize = 10;

/// All that the downloads of one read have in common.
pub struct Downloader<'a> {
    pub web: &'a Web,
    pub access: &'a Access,
    pub accept: &'static str,
    pub shelf: Option<Shelf>,
    /// Ends every wait.
    pub cancel: CancellationToken,
}

pub struct Download {
    /// Where it came from, after any redirects.
    pub url: Url,
    /// What its `Link` header names as `next`.
    pub next: Option<String>,
    /// Whether the server has said that it may have nothing in it.
    pub may_be_empty: bool,
    arrival: Arrival,
    copy: Option<Copy>,
    max_body: u64,
}

/// A file that is still being written.
struct Arrival {
    file: Arc<File>,
    offset: u64,
    end: u64,
    /// Tells how far the file has got, and then that it is whole. `None` after that.
    progress: Option<mpsc::Receiver<Result<Option<u64>>>>,
    _writer: Option<AbortOnDropHandle<()>>,
}

impl Downloader<'_> {
    /// Blocks until the answer has begun.
    pub fn get(&mut self, url: &Url) -> Result<Download> {
        let (cancel, runtime) = (self.cancel.clone(), Handle::current());
        runtime.block_on(cancel.run_until_cancelled(self.begin(url))).ok_or_else(cancelled)?
    }

    async fn begin(&mut self, first: &Url) -> Result<Download> {
        let kept = self.shelf.as_mut().and_then(|shelf| shelf.take(first));
        let mut headers = kept.as_ref().map(|copy| copy.label.conditions()).unwrap_or_default();
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        if !self.access.headers.contains_key("accept") {
            headers.insert("accept", HeaderValue::from_static(self.accept));
        }
        let (url, answer) = self.follow(first.clone(), &headers).await?;
        let (status, said) = (answer.response.status(), answer.response.headers());
        let (next, max_body) = (super::link::next(said), self.access.max_body);
        if let (StatusCode::NOT_MODIFIED, Some(copy)) = (status, &kept) {
            let (file, (offset, end)) = (copy.file.clone(), copy.span().map_err(explain)?);
            let arrival = Arrival { file, offset, end, progress: None, _writer: None };
            let (next, may_be_empty) = (next.or(copy.label.next.clone()), copy.label.may_be_empty);
            return Ok(Download { url, next, may_be_empty, arrival, copy: kept, max_body });
        }
        drop(kept);
        if !matches!(
            status,
            StatusCode::OK | StatusCode::NON_AUTHORITATIVE_INFORMATION | StatusCode::NO_CONTENT
        ) {
            return Err(refusal(status));
        }
        check_encoding(said)?;
        let kind = said.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        let may_be_empty =
            status == StatusCode::NO_CONTENT || kind.contains("ndjson") || kind.contains("jsonl");
        let label = Label::of(said, next.clone(), may_be_empty);
        let copy =
            self.shelf.as_ref().zip(label).and_then(|(shelf, label)| shelf.begin(first, label));
        let arrival = self.spool(answer, copy.as_ref()).map_err(unwritable)?;
        Ok(Download { url, next, may_be_empty, arrival, copy, max_body })
    }

    async fn follow(&self, mut url: Url, headers: &HeaderMap) -> Result<(Url, Answer)> {
        for _ in 0..=MOST_REDIRECTS {
            let ask = Ask { method: Method::GET, url: &url, headers, body: None };
            let answer = self.web.send(self.access, ask).await?;
            let is_redirect = matches!(answer.response.status().as_u16(), 301..=303 | 307 | 308);
            let Some(to) = answer.response.headers().get(LOCATION).filter(|_| is_redirect) else {
                return Ok((url, answer));
            };
            let target = web_url(&String::from_utf8_lossy(to.as_bytes()), Some(&url))
                .map_err(|error| Error::permanent(format!("the target of its redirect {error}")))?;
            if url.scheme() == "https" && target.scheme() == "http" {
                return Err(Error::permanent(format!(
                    "it redirects to {} without TLS",
                    host_of(&target)
                )));
            }
            url = target;
        }
        Err(Error::permanent(format!("it redirects more than {MOST_REDIRECTS} times")))
    }

    fn spool(&self, mut answer: Answer, copy: Option<&Copy>) -> io::Result<Arrival> {
        let (file, offset) = match copy {
            Some(copy) => (copy.file.clone(), copy.span()?.0),
            None => (Arc::new(tempfile::tempfile()?), 0),
        };
        let ((tell, progress), timeout, written) =
            (mpsc::channel(), self.access.timeout, file.clone());
        let cancel = self.cancel.clone();
        let writer = tokio::spawn(async move {
            let mut end = offset;
            let writing = async {
                while let Some(chunk) = answer.chunk().await? {
                    written.write_all_at(&chunk, end).map_err(unwritable)?;
                    end += chunk.len() as u64;
                    _ = tell.send(Ok(Some(end)));
                    answer.deadline = Instant::now() + timeout;
                }
                Ok(None)
            };
            _ = cancel.run_until_cancelled(writing).await.map(|outcome| tell.send(outcome));
        });
        let _writer = Some(AbortOnDropHandle::new(writer));
        Ok(Arrival { file, offset, end: offset, progress: Some(progress), _writer })
    }
}

impl Download {
    /// The body, decompressed and without a byte order mark. `before_waiting` is called whenever
    /// all that has arrived was read.
    pub fn body<'a>(&'a mut self, before_waiting: &'a dyn Fn()) -> Result<impl BufRead + 'a> {
        let bytes = BufReader::new(Following(&mut self.arrival, before_waiting));
        // A server may compress a file that is compressed already.
        let mut text = limited(gunzip(bytes).and_then(gunzip).map_err(explain)?, self.max_body);
        match text.fill_buf().map_err(explain)? {
            [0xef, 0xbb, 0xbf, ..] => text.consume(3),
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                return Err(Error::permanent("it is in UTF-16, and has to be in UTF-8"));
            }
            _ => {}
        }
        Ok(text)
    }

    /// Has the next read ask whether it has changed. Call it once the body was found sound.
    pub fn keep(self) {
        self.copy.into_iter().for_each(|copy| copy.keep(self.arrival.end));
    }
}

struct Following<'a>(&'a mut Arrival, &'a dyn Fn());

impl Read for Following<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(arrival, before_waiting) = self;
        while arrival.offset == arrival.end
            && let Some(progress) = &arrival.progress
        {
            let news = progress.try_recv().or_else(|_| {
                before_waiting();
                progress.recv()
            });
            match news.unwrap_or_else(|_| Err(cancelled())).map_err(io::Error::other)? {
                Some(end) => arrival.end = end,
                None => arrival.progress = None,
            }
        }
        let count = buffer.len().min((arrival.end - arrival.offset) as usize);
        arrival.file.read_exact_at(&mut buffer[..count], arrival.offset)?;
        arrival.offset += count as u64;
        Ok(count)
    }
}

fn cancelled() -> Error {
    Error::passing("the read was cancelled")
}

fn unwritable(error: io::Error) -> Error {
    Error::passing(format!("cannot write its answer to a temporary file: {error}"))
        .help("make room in the state folder and in TMPDIR")
}
