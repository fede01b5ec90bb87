//! Decompressing a body, within a limit.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
use reqwest::header::{CONTENT_ENCODING, HeaderMap};

use super::web::too_large;
use crate::model::{Error, Result};

const BUFFER: usize = 64 * 1024;

/// Whether the body is said to be gzipped. No other encoding is understood.
pub(super) fn check_encoding(headers: &HeaderMap) -> Result<bool> {
    let encoding = headers.get(CONTENT_ENCODING).and_then(|value| value.to_str().ok());
    match encoding.unwrap_or_default().to_ascii_lowercase().as_str() {
        "" | "identity" => Ok(false),
        "gzip" | "x-gzip" => Ok(true),
        other => Err(Error::permanent(format!("its answer has the encoding `{other:.40}`"))
            .help("ask for nothing but gzip in `Accept-Encoding`")),
    }
}

/// Unpacks `bytes` if they begin as gzip does, and no text can.
pub(super) fn gunzip<'a>(mut bytes: impl BufRead + 'a) -> io::Result<Box<dyn BufRead + 'a>> {
    Ok(match bytes.fill_buf()?.first() {
        Some(0x1f) => Box::new(BufReader::with_capacity(BUFFER, MultiGzDecoder::new(bytes))),
        _ => Box::new(bytes),
    })
}

/// Fails where `bytes` have more than `limit`.
pub(super) fn limited(bytes: impl Read, limit: u64) -> impl BufRead {
    struct Limited<R> {
        bytes: R,
        count: u64,
        limit: u64,
    }
    impl<R: Read> Read for Limited<R> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let count = self.bytes.read(buffer)?;
            self.count += count as u64;
            if self.count > self.limit {
                Err(io::Error::other(too_large(self.limit)))
            } else {
                Ok(count)
            }
        }
    }
    BufReader::with_capacity(BUFFER, Limited { bytes, count: 0, limit })
}

/// Why a body could not be read.
pub fn explain(error: impl std::borrow::Borrow<io::Error>) -> Error {
    let error = error.borrow();
    let ours = error.get_ref().and_then(|inner| inner.downcast_ref::<Error>());
    ours.cloned().unwrap_or_else(|| Error::passing(format!("its answer cannot be read: {error}")))
}
