//! Copies of a job's pages, so that a page that has not changed need not be sent again.
//!
//! A file is its own length as a little-endian `u64`, a line of JSON, and the body as it was sent.
//! Any may be lost or deleted at any time, so no failure here fails a read.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use reqwest::header::{DATE, ETAG, HeaderMap, IF_MODIFIED_SINCE, IF_NONE_MATCH, LAST_MODIFIED};
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempPath};
use url::Url;
use xxhash_rust::xxh3::Xxh3;

use crate::model::Access;

/// For one read.
pub struct Shelf {
    folder: PathBuf,
    /// Other headers may get other answers.
    hasher: Xxh3,
    began: SystemTime,
    used: HashSet<PathBuf>,
}

/// What has to be known of an answer beside its body.
#[derive(Serialize, Deserialize)]
pub(super) struct Label {
    etag: Option<String>,
    modified: Option<String>,
    pub next: Option<String>,
    pub may_be_empty: bool,
}

/// Unless it is kept, it is deleted.
pub(super) struct Copy {
    pub file: Arc<File>,
    pub label: Label,
    body_offset: u64,
    now_at: TempPath,
    place: PathBuf,
}

impl Shelf {
    pub fn new(folder: &Path, access: &Access) -> Self {
        let mut hasher = Xxh3::new();
        access.headers.values().for_each(|value| hasher.update(value.as_bytes()));
        access.parameters.iter().for_each(|(_, value)| hasher.update(value.as_bytes()));
        Self { folder: folder.to_owned(), hasher, began: SystemTime::now(), used: HashSet::new() }
    }

    /// Deletes what the read had no use for. Call it after a complete one.
    pub fn tidy(self) {
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let modified = entry.metadata().and_then(|about| about.modified());
            if !self.used.contains(&entry.path()) && modified.is_ok_and(|time| time < self.began) {
                _ = fs::remove_file(entry.path());
            }
        }
    }

    pub(super) fn take(&mut self, url: &Url) -> Option<Copy> {
        let place = self.place(url);
        self.used.insert(place.clone());
        let file = File::open(&place).ok()?;
        let (mut reader, mut length, mut line) = (BufReader::new(&file), [0; 8], String::new());
        reader.read_exact(&mut length).and_then(|()| reader.read_line(&mut line)).ok()?;
        // After a power cut it may lack its end.
        (file.metadata().ok()?.len() == u64::from_le_bytes(length)).then_some(())?;
        Some(Copy {
            label: serde_json::from_str(&line).ok()?,
            body_offset: (length.len() + line.len()) as u64,
            file: file.into(),
            now_at: TempPath::try_from_path(&place).ok()?,
            place,
        })
    }

    /// A copy that is yet to get its body.
    pub(super) fn begin(&self, url: &Url, label: Label) -> Option<Copy> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder).ok()?;
        let (mut file, now_at) = NamedTempFile::new_in(&self.folder).ok()?.into_parts();
        let head = [&[0; 8][..], &serde_json::to_vec(&label).ok()?, b"\n"].concat();
        file.write_all(&head).ok()?;
        Some(Copy {
            file: file.into(),
            label,
            body_offset: head.len() as u64,
            now_at,
            place: self.place(url),
        })
    }

    fn place(&self, url: &Url) -> PathBuf {
        let mut hasher = self.hasher.clone();
        hasher.update(url.as_str().as_bytes());
        self.folder.join(format!("{:032x}", hasher.digest128()))
    }
}

impl Copy {
    /// Where the body is in the file.
    pub fn span(&self) -> io::Result<(u64, u64)> {
        Ok((self.body_offset, self.file.metadata()?.len()))
    }

    pub fn keep(self, length: u64) {
        if *self.now_at == self.place {
            _ = self.now_at.keep();
        } else if self.file.write_all_at(&length.to_le_bytes(), 0).is_ok() {
            _ = self.now_at.persist(&self.place);
        }
    }
}

impl Label {
    /// `None` if the server could not tell whether the answer has changed.
    pub fn of(headers: &HeaderMap, next: Option<String>, may_be_empty: bool) -> Option<Self> {
        let text = |name| Some(headers.get(name)?.to_str().ok()?.to_owned());
        let time = |name| httpdate::parse_http_date(&text(name)?).ok();
        // It may change again within that second. Servers of files make their ETags of that time too.
        let is_too_new = time(LAST_MODIFIED).is_some_and(|modified| Some(modified) >= time(DATE));
        let (etag, modified) = (text(ETAG), text(LAST_MODIFIED));
        (!is_too_new && (etag.is_some() || modified.is_some())).then_some(Self {
            etag,
            modified,
            next,
            may_be_empty,
        })
    }

    pub fn conditions(&self) -> HeaderMap {
        let condition = match &self.etag {
            Some(etag) => Some((IF_NONE_MATCH, etag)),
            None => self.modified.as_ref().map(|modified| (IF_MODIFIED_SINCE, modified)),
        };
        condition.and_then(|(name, value)| Some((name, value.parse().ok()?))).into_iter().collect()
    }
}
