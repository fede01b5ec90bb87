//! Finding and reading the configuration's files.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use toml::de::DeTable;

use super::problem::{Location, Problems};
use crate::model::{Error, Result};

/// Room for tens of thousands of jobs. More is a wrong path, such as a database or a device.
const LARGEST_FILE: u64 = 16 * 1024 * 1024;

/// The main file: the one `given`, or the first of the usual ones that exists.
pub fn locate(given: Option<PathBuf>) -> Result<PathBuf> {
    let usual = ["preheat.toml", "/etc/preheat/preheat.toml"].map(PathBuf::from);
    given.or_else(|| usual.into_iter().find(|path| path.exists())).ok_or_else(|| {
        Error::permanent("there is no ./preheat.toml and no /etc/preheat/preheat.toml")
            .help("write one with `preheat init URL`, name it with --config, or see preheat at work with `preheat demo`")
    })
}

/// The text of a file, however its editor marks the encoding and ends the lines.
pub(super) fn read_text(path: &Path) -> Result<String> {
    let cannot = |why: &dyn std::fmt::Display| {
        Error::permanent(format!("cannot read {}: {why}", path.display()))
    };
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
        .map_err(|error| cannot(&error))?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(cannot(&"it is larger than 16 MiB"));
    }
    let text = String::from_utf8(bytes)
        .map_err(|_| cannot(&"it is not UTF-8").help("save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

pub(super) struct File {
    path: PathBuf,
    text: String,
    line_starts: Vec<usize>,
}

impl File {
    /// The main file and then the job files, by name. Nothing, if the first cannot be read.
    pub fn read_all(main: &Path, problems: &Problems) -> Vec<Self> {
        let read =
            |path: PathBuf| Self::read(path).map_err(|error| problems.error(error, None)).ok();
        let Some(first) = read(main.to_owned()) else { return Vec::new() };
        let folder = main.with_file_name("jobs");
        let others = job_files(&folder).unwrap_or_else(|error| {
            let message = format!("cannot list {}: {error}", folder.display());
            problems.error(Error::permanent(message), None);
            Vec::new()
        });
        std::iter::once(first).chain(others.into_iter().filter_map(read)).collect()
    }

    pub fn read(path: PathBuf) -> Result<Self> {
        let text = read_text(&path)?;
        let later_lines = text.match_indices('\n').map(|(at, _)| at + 1);
        let line_starts = std::iter::once(0).chain(later_lines).collect();
        Ok(Self { path, text, line_starts })
    }

    /// The file's table, if it is valid TOML.
    pub fn parse(&self, problems: &Problems) -> Option<DeTable<'_>> {
        let (table, errors) = DeTable::parse_recoverable(&self.text);
        let mut lines = hashbrown::HashSet::new();
        for error in &errors {
            let location = error.span().map(|span| self.location(span.start));
            // One slip often trips the parser several times.
            if lines.insert(location.as_ref().map(|location| location.line)) {
                let error = Error::permanent(format!("invalid TOML: {}", error.message())).help(
                    "write each setting once, as name = \"text\" in straight quotes; \
                     text of several lines goes between \"\"\"",
                );
                problems.error(error, location);
            }
        }
        errors.is_empty().then(|| table.into_inner())
    }

    pub fn location(&self, offset: usize) -> Location {
        let line = self.line_starts.partition_point(|&start| start <= offset);
        let before = self.text.get(self.line_starts[line - 1]..offset).unwrap_or_default();
        Location { file: self.path.clone(), line, column: before.chars().count() + 1 }
    }
}

fn job_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let mut paths = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        // Editors and macOS leave hidden twins, such as `.#a.toml` and `._a.toml`.
        if name.ends_with(".toml") && !name.starts_with('.') {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}
