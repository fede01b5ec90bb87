//! Sending commands and having their replies, on a connection that one task has to itself.
//!
//! A comparison reads back all that a job has written. The `redis` crate's connections take three
//! times as long to decode that as Redis does to send it, since they copy each word to the heap.
//! So replies are decoded by `redis-protocol`, and stay in the buffer that they came into.

use std::io;

use redis::{Pipeline, Value};
use redis_protocol::resp2::decode::decode_range;
use redis_protocol::resp2::types::RangeFrame;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const LEAST_ROOM: usize = 4096;
const MOST_ROOM_AHEAD: usize = 1024 * 1024;

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send + Sync {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Stream for T {}

pub(super) struct Connection {
    pub stream: Box<dyn Stream>,
    /// Of the last replies. The next are likely as large.
    size: usize,
}

impl Connection {
    pub fn over(stream: Box<dyn Stream>) -> Self {
        Self { stream, size: 0 }
    }

    /// If this fails or is dropped, the connection is of no more use.
    pub async fn exchange(&mut self, commands: &Pipeline) -> io::Result<Replies> {
        let (reader, mut writer) = tokio::io::split(&mut self.stream);
        let writing = async {
            writer.write_all(&commands.get_packed_pipeline()).await?;
            writer.flush().await
        };
        // A proxy may take no more commands until its replies are read.
        let reading = Replies::read(reader, commands.len(), self.size.min(MOST_ROOM_AHEAD));
        let ((), replies) = tokio::try_join!(writing, reading)?;
        self.size = replies.bytes.len();
        Ok(replies)
    }
}

pub(super) struct Replies {
    bytes: Vec<u8>,
    /// Each with the place in `bytes` that its ranges count from.
    frames: Vec<(usize, RangeFrame)>,
}

impl Replies {
    async fn read(mut from: impl AsyncRead + Unpin, count: usize, size: usize) -> io::Result<Self> {
        let garbled = || io::Error::other("its answer is not one that Redis gives");
        let mut bytes = Vec::with_capacity(size + 2 * LEAST_ROOM);
        let (mut frames, mut at) = (Vec::with_capacity(count), 0);
        while frames.len() < count {
            bytes.reserve(LEAST_ROOM);
            if from.read_buf(&mut bytes).await? == 0 {
                let closed = "the server closed the connection";
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, closed));
            }
            // A long array would be decoded from its start for each part of it that comes.
            if bytes.len() > LEAST_ROOM && !bytes.ends_with(b"\r\n") {
                continue;
            }
            while let Some((frame, length)) = decode_range(&bytes[at..]).map_err(|_| garbled())? {
                frames.push((at, frame));
                at += length;
            }
        }
        if (frames.len(), at) == (count, bytes.len()) {
            Ok(Self { bytes, frames })
        } else {
            Err(garbled())
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Reply<'_>> {
        self.frames.iter().map(|(at, frame)| Reply { bytes: &self.bytes[*at..], frame })
    }

    pub fn retain(&mut self, mut keep: impl FnMut() -> bool) {
        self.frames.retain(|_| keep());
    }

    pub fn into_values(self) -> Vec<Value> {
        self.iter().map(Reply::to_value).collect()
    }
}

#[derive(Clone, Copy)]
pub(super) struct Reply<'a> {
    bytes: &'a [u8],
    frame: &'a RangeFrame,
}

impl<'a> Reply<'a> {
    /// Its bytes, if it is a string.
    #[inline]
    pub fn word(self) -> Option<&'a [u8]> {
        let RangeFrame::BulkString((start, end)) = *self.frame else { return None };
        self.bytes.get(start..end)
    }

    /// Those of an array.
    pub fn elements(self) -> Option<impl ExactSizeIterator<Item = Self> + Clone> {
        let RangeFrame::Array(frames) = self.frame else { return None };
        Some(frames.iter().map(move |frame| Self { frame, ..self }))
    }

    pub fn to_value(self) -> Value {
        match *self.frame {
            RangeFrame::Null => Value::Nil,
            RangeFrame::Integer(number) => Value::Int(number),
            RangeFrame::BulkString((start, end)) => {
                Value::BulkString(self.bytes[start..end].into())
            }
            RangeFrame::Array(ref frames) => {
                Value::Array(frames.iter().map(|frame| Self { frame, ..self }.to_value()).collect())
            }
            RangeFrame::SimpleString((start, end)) => match &self.bytes[start..end] {
                b"OK" => Value::Okay,
                text => Value::SimpleString(String::from_utf8_lossy(text).into()),
            },
            RangeFrame::Error((start, end)) => {
                let text = String::from_utf8_lossy(&self.bytes[start..end]);
                // That is the only way to make one, and a line of text always parses.
                redis::parse_redis_value(format!("-{text}\r\n").as_bytes()).unwrap_or_default()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn reply() -> impl Strategy<Value = Vec<u8>> {
        let word =
            prop_oneof![vec(any::<u8>(), 0..9), "[\r\n$*1]{0,9}|a{5000}".prop_map(Vec::from)];
        let plain = prop_oneof![
            word.prop_map(
                |word| [format!("${}\r\n", word.len()).as_bytes(), &word, b"\r\n"].concat()
            ),
            "(:-?[1-9][0-9]{0,9}|\\+OK|\\+QUEUED|[$*]-1|-(ERR|MOVED|OOM)( [a-z ]{1,9})?)\r\n"
                .prop_map(Vec::from),
        ];
        plain.prop_recursive(3, 20, 5, |inner| {
            vec(inner, 0..5)
                .prop_map(|all| [format!("*{}\r\n", all.len()).into_bytes(), all.concat()].concat())
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn replies_read_as_the_redis_crate_reads_them_however_they_are_cut(all in vec(reply(), 1..5), cut: usize) {
            let bytes = all.concat();
            let (first, second) = bytes.split_at(cut % bytes.len());
            let read = |from| Replies::read(AsyncReadExt::chain(first, from), all.len(), 0).now_or_never().unwrap();
            let expected = Vec::from_iter(all.iter().map(|reply| redis::parse_redis_value(reply).unwrap()));
            prop_assert_eq!(read(second).unwrap().into_values(), expected);
            prop_assert!(read(&second[..second.len() - 1]).is_err());
        }
    }
}
