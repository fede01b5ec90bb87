//! Bytes that are too many for memory, in a file that has no name and so goes when the process does.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use crate::model::{Error, Result};

#[derive(Default)]
pub(super) struct Scratch {
    /// Made at the first write.
    file: Option<File>,
    length: u64,
}

/// Where some bytes are in the file.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    offset: u64,
    length: usize,
}

impl Scratch {
    pub fn write(&mut self, bytes: &[u8]) -> Result<Stretch> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile().map_err(explain)?),
        };
        file.write_all(bytes).map_err(explain)?;
        let stretch = Stretch { offset: self.length, length: bytes.len() };
        self.length += bytes.len() as u64;
        Ok(stretch)
    }

    /// Appends what was written there to `out`.
    pub fn read(&self, Stretch { offset, length }: Stretch, out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        out.resize(start + length, 0);
        self.file
            .iter()
            .try_for_each(|file| file.read_exact_at(&mut out[start..], offset))
            .map_err(explain)
    }
}

fn explain(error: io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::passing(format!(
        "cannot keep the rows of a large collection or filter in {}: {error}",
        folder.display()
    ))
    .help("make room there, or name another folder in TMPDIR")
}
