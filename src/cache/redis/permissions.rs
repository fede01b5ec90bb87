//! Whether each primary lets the user do all that some jobs take.
//!
//! A server checks a command against its ACL when it queues it. So the commands go into a
//! transaction, which is never executed.

use std::collections::BTreeSet;

use redis::{Value, cmd, pipe};

use super::Redis;
use super::survey::info;
use crate::model::{Error, Job, RedisType, Result};

/// Commands, each with `K` for a key and enough arguments to be queued.
const OWN: &str = "EVAL 1 1 K,WATCH K,UNWATCH,SCAN 0,EXISTS K,UNLINK K,GET K,SET K 1,ZADD K 1 1,ZSCORE K 1,ZCARD K,\
    ZRANGE K 1 1,ZRANGEBYSCORE K 1 1,ZREMRANGEBYSCORE K 1 1,HMGET K 1,HSET K 1 1,HDEL K 1,XADD K * 1 1,XTRIM K MAXLEN 1,\
    XREVRANGE K + -,PUBLISH K 1";
const ANY: &str = "EXISTS K,UNLINK K,PEXPIRE K 1,PERSIST K,PTTL K";
const FILTER: &str =
    "TYPE K,GETRANGE K 1 1,GETBIT K 1,SETBIT K 1 1,BITFIELD K,APPEND K 1,RENAME K K,XRANGE K - +";

fn commands_of(job: &Job) -> &'static str {
    match job.key_type.stored_as() {
        _ if job.filter.is_some() => FILTER,
        RedisType::String => "GET K,MGET K,SET K 1,MSET K 1",
        RedisType::Hash => "HSET K 1 1,HRANDFIELD K,HGETALL K,HLEN K,RENAME K K",
        RedisType::Set => "SADD K 1,SRANDMEMBER K,SMISMEMBER K 1,SMEMBERS K,SCARD K,RENAME K K",
        RedisType::Zset => "ZADD K 1 1,ZRANGE K 1 1,ZCARD K,RENAME K K",
        RedisType::List => "RPUSH K 1,LRANGE K 1 1,LLEN K,RENAME K K",
    }
}

impl Redis {
    /// What the user may not do, for preheat's own keys or for a job's, at each primary.
    pub async fn refusals(&self, jobs: &[&Job]) -> Result<Vec<Error>> {
        let own = format!("{}:invalidations", self.namespace);
        let mut wanted = vec![("preheat's own keys".to_owned(), own, OWN.to_owned())];
        for job in jobs {
            for key in [&job.key].into_iter().chain(job.backup_key().map(|twin| twin.template())) {
                wanted.push((
                    format!("job `{}`", job.family),
                    key.literals().join("0"),
                    format!("{ANY},{}", commands_of(job)),
                ));
            }
        }
        let wanted = &wanted;
        let refusals = self.everywhere(|node| async move {
            let (mut commands, mut asked) = (pipe(), Vec::new());
            commands.cmd("MULTI");
            node.check(&node.link().await?.ask(&commands).await?.pop().unwrap_or_default())?;
            for (subject, key, list) in wanted {
                for words in list.split(',').map(|command| Vec::from_iter(command.split(' '))) {
                    let mut command = cmd(words[0]);
                    words[1..]
                        .iter()
                        .for_each(|word| _ = command.arg(if *word == "K" { key } else { *word }));
                    commands.add_command(command);
                    asked.push((subject, key, words[0].to_lowercase()));
                }
            }
            // The connection is dropped, and the transaction with it.
            let replies = node.link().await?.ask(&commands).await?;
            let mut refusals = BTreeSet::new();
            for ((subject, key, name), reply) in asked.into_iter().zip(&replies[1..]) {
                let Value::ServerError(error) = reply else { continue };
                let rule = match error.details().unwrap_or_default() {
                    _ if error.code() != "NOPERM" => continue,
                    text if text.contains("channel") => format!("&{key}"),
                    text if text.contains("command") => format!("+{name}"),
                    _ => format!("~{}*", key.split_inclusive(':').next().unwrap_or_default()),
                };
                refusals.insert((subject, rule));
            }
            let refusals = Vec::from_iter(refusals);
            let error = |lacks: &[(&String, String)]| {
                let rules = Vec::from_iter(lacks.iter().map(|(_, rule)| &**rule)).join(" ");
                Error::passing(format!(
                    "cache `{}`: {}: {} answered NOPERM for {rules}",
                    self.name, lacks[0].0, node.address
                ))
                .help(format!(
                    "grant the user that, as by `ACL SETUSER USER {rules}` on every node"
                ))
            };
            Ok(Vec::from_iter(refusals.chunk_by(|a, b| a.0 == b.0).map(error)))
        });
        Ok(refusals.await?.concat())
    }

    pub async fn may_ask_info(&self) -> Result<bool> {
        let answers = self.everywhere(|node| async move { info(&node, "server").await }).await?;
        Ok(answers.iter().all(Option::is_some))
    }
}
