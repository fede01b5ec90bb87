//! Reading whole keys for someone who is waiting.

use redis::{Pipeline, Value};

use super::Redis;
use crate::model::{RedisType, Result};

impl Redis {
    /// What each of `keys` holds, as an entry's parts. A value of another type counts as nothing.
    /// It does not wait for a server that is away.
    pub async fn read(&self, kind: RedisType, keys: &[&[u8]]) -> Result<Vec<Option<Vec<Vec<u8>>>>> {
        self.scatter_after(&super::BACKOFF[..1], keys, |node, share| async move {
            let mut commands = Pipeline::with_capacity(share.len());
            for key in share.into_iter().map(|index| keys[index]) {
                match kind {
                    RedisType::String => commands.cmd("GET").arg(key),
                    RedisType::Hash => commands.cmd("HGETALL").arg(key),
                    RedisType::Set => commands.cmd("SMEMBERS").arg(key),
                    RedisType::List => commands.cmd("LRANGE").arg(key).arg(0).arg(-1),
                    RedisType::Zset => {
                        commands.cmd("ZRANGE").arg(key).arg(0).arg(-1).arg("WITHSCORES")
                    }
                };
            }
            let parts = |reply| match reply {
                Value::Nil => Ok(None),
                Value::BulkString(value) => Ok(Some(vec![value])),
                Value::ServerError(error) if error.code() == "WRONGTYPE" => Ok(None),
                reply => {
                    let mut parts: Vec<Vec<u8>> = node.parse(reply)?;
                    if kind == RedisType::Zset {
                        parts.chunks_exact_mut(2).for_each(<[_]>::reverse);
                    }
                    Ok(Some(parts).filter(|parts| !parts.is_empty()))
                }
            };
            node.ask_shared(&commands).await?.into_iter().map(parts).collect()
        })
        .await
    }
}
