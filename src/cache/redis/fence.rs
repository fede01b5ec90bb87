//! The fences: how a cache refuses a write that has been overtaken (promise 3).
//!
//! Closing a connection is no such guard. A batch that timed out, or that a frozen process had
//! ready, can land at any later time. So each primary holds two sorted sets, and a batch takes
//! effect only if both let it pass.
//!
//! - A job's fence holds the random epoch of the lease that may write the job's keys.
//! - The purge fence holds the latest purged keys, scored by version, and a random epoch whose
//!   score is a floor: below it, keys have been forgotten. A writer reads that epoch, *then* the
//!   purge log up to some version, and leaves out what the log names. Its batch is refused if the
//!   epoch is gone, the floor is above its version, or it has a key that was purged since.

use redis::{Arg, Cmd, Pipeline, Value, cmd, pipe};

use super::Redis;
use super::fault::Fault;
use super::node::{Node, Seat, command, push};
use crate::cache::terms::{Epochs, Fence, Pass, Passage, random_epoch};
use crate::model::{Error, Result, Retry};

const RAISE: &str = include_str!("raise.lua");
const EPOCH: &str = include_str!("epoch.lua");
const COMMIT: &str = concat!(include_str!("fence.lua"), include_str!("commit.lua"));

/// Up to these, a script's one round trip costs less than a transaction's two. Lua hashes every byte.
const FEW_WORDS: usize = 48;
const FEW_BYTES: usize = 16 * 1024;

/// What a batch does to the server's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Growth {
    Grows,
    /// It has to work on a full server too, which refuses any transaction.
    Shrinks,
}

impl Redis {
    /// Shuts out every earlier lease of `job`. It is `None` if a primary has had a later one.
    pub async fn raise_fence(&self, job: &str, lease: i64) -> Result<Option<Fence>> {
        let (key, epoch) = (self.job_fence(job), random_epoch());
        self.confirm().await?;
        let nodes =
            self.everywhere(|node| {
                let raise =
                    node.eval(RAISE).arg(1).arg(node.local(&key)).arg(&epoch).arg(lease).take();
                async move {
                    node.ask_one(raise).await.map(|is_raised: bool| is_raised.then_some(node.id))
                }
            });
        let nodes: Option<_> = nodes.await?.into_iter().collect();
        Ok(nodes.map(|nodes| Fence { key, epoch, nodes }))
    }

    pub async fn remove_fence(&self, job: &str) -> Result<()> {
        self.unlink_everywhere(&self.job_fence(job)).await
    }

    /// The caller must read the purge log *after* this.
    pub async fn epochs(&self) -> Result<Epochs> {
        let epochs = self.everywhere(|node| async move {
            // No purged key starts with the namespace.
            let fresh = format!("{}:{}", self.namespace, random_epoch());
            let read = cmd("EVAL").arg(EPOCH).arg(1).arg(self.purge_fence(&node)).arg(fresh).take();
            Ok((node.id, node.ask_one(read).await?))
        });
        Ok(Epochs(epochs.await?.into_iter().collect()))
    }

    /// Has every writer read the purge log again before it writes. That is always safe.
    pub async fn drop_purge_fence(&self) -> Result<()> {
        self.unlink_everywhere(&format!("{}:purges", self.namespace)).await
    }

    pub(super) fn purge_fence(&self, node: &Node) -> String {
        node.local(&format!("{}:purges", self.namespace))
    }

    fn job_fence(&self, job: &str) -> String {
        format!("{}:fence:{job}", self.namespace)
    }

    async fn unlink_everywhere(&self, key: &str) -> Result<()> {
        self.everywhere(
            |node| async move { node.ask_one::<()>(node.unlink_own(node.local(key))).await },
        )
        .await
        .map(drop)
    }

    /// `None` if `pass` is from before the present connections to `node`.
    pub(super) fn gate<'a>(
        &self,
        node: &'a Node,
        pass: &'a Pass,
    ) -> Result<Option<Gate<'a>>, Fault> {
        if node.seat == Seat::Slotless {
            return Err(Fault::moving(format!("{} is importing its first slot", node.address)));
        }
        let keys = [node.local(&pass.fence.key), self.purge_fence(node)];
        Ok(pass.epochs.0.get(&node.id).map(|purge_epoch| Gate { node, pass, keys, purge_epoch }))
    }

    /// Whether a failover or a resharding may have come since `fence` was raised, or be under way.
    pub async fn may_have_moved(&self, fence: &Fence) -> bool {
        if !self.locator.can_move() {
            return false;
        }
        let nodes = self.retrying_after(&[], |topology| async move {
            self.locator.confirm(&topology).await?;
            Ok(Vec::from_iter(topology.nodes().iter().map(|node| node.id)))
        });
        nodes.await.map_or_else(|error| error.retry == Retry::Passing, |nodes| nodes != fence.nodes)
    }
}

/// A pass at one primary.
pub(super) struct Gate<'a> {
    node: &'a Node,
    pass: &'a Pass,
    /// The job's fence and the purge fence.
    keys: [String; 2],
    purge_epoch: &'a str,
}

impl Gate<'_> {
    /// Runs `commands`, which touch `keys`, as one step, if the fences let them.
    pub async fn run(
        &self,
        growth: Growth,
        keys: &[&[u8]],
        commands: Vec<Cmd>,
    ) -> Result<Passage, Fault> {
        let all = || commands.iter().flat_map(words);
        let is_little =
            all().nth(FEW_WORDS).is_none() && all().map(<[u8]>::len).sum::<usize>() <= FEW_BYTES;
        let mut transaction = Pipeline::with_capacity(commands.len() + 2);
        transaction.cmd("MULTI");
        commands.into_iter().for_each(|command| _ = transaction.add_command(command));
        transaction.cmd("EXEC");
        if self.node.is_single() && !is_little {
            match self.by_transaction(keys, &transaction).await {
                Ok(Some(passage)) => return Ok(passage),
                Ok(None) => {}
                Err(Fault::Busy(_)) if growth == Growth::Shrinks => {}
                Err(fault) => return Err(fault),
            }
        }
        let commands = || transaction.cmd_iter().skip(1).take(transaction.len() - 2);
        let size = commands()
            .flat_map(words)
            .fold((0, 0), |(count, bytes), word| (count + 2, bytes + word.len() + 2));
        let mut script = self.script(COMMIT, keys, size);
        script.arg(growth == Growth::Grows);
        for command in commands() {
            script.arg(command.args_iter().len());
            words(command).for_each(|word| push(&mut script, word));
        }
        self.verdict(script).await
    }

    /// The cheap way, which a Cluster does not allow: look as `fence.lua` does, then commit. It is
    /// `None` if a fence was touched in between.
    async fn by_transaction(
        &self,
        keys: &[&[u8]],
        transaction: &Pipeline,
    ) -> Result<Option<Passage>, Fault> {
        let (node, [job_fence, purge_fence]) = (self.node, &self.keys);
        let mut link = node.link().await?;
        let mut look = pipe();
        look.cmd("WATCH").arg(&self.keys);
        look.cmd("ZSCORE").arg(job_fence).arg(&self.pass.fence.epoch);
        look.cmd("ZSCORE").arg(purge_fence).arg(self.purge_epoch);
        look.cmd("ZRANGEBYSCORE")
            .arg(purge_fence)
            .arg(format!("({}", self.pass.version))
            .arg("+inf");
        let ((), standing, floor, recent): ((), Option<()>, Option<f64>, Vec<Vec<u8>>) =
            node.parse(Value::Array(link.ask(&look).await?))?;
        if standing.is_none() {
            drop(link);
            return Err(fallen(self.node).await);
        }
        let purged: hashbrown::HashSet<_> = recent.iter().map(Vec::as_slice).collect();
        if floor.is_none_or(|floor| floor > self.pass.version as f64)
            || keys.iter().any(|key| purged.contains(key))
        {
            link.ask(pipe().cmd("UNWATCH")).await?;
            link.release();
            return Ok(Some(Passage::Behind));
        }
        let replies = link.ask(transaction).await?;
        replies.iter().try_for_each(|reply| node.check(reply))?;
        link.release();
        Ok((replies.last() != Some(&Value::Nil)).then_some(Passage::Done))
    }

    /// A call of a script that opens with `fence.lua`, with room for more words and bytes.
    pub fn script(&self, lua: &str, keys: &[&[u8]], (words, bytes): (usize, usize)) -> Cmd {
        // A Cluster refuses declared keys of several slots, yet lets a script touch them.
        let declared = if self.node.is_single() { keys } else { &[] };
        let declared_bytes: usize = declared.iter().map(|key| key.len()).sum();
        let mut script =
            command("EVAL", words + declared.len() + 8, bytes + declared_bytes + lua.len() + 512);
        script.arg(&*self.node.guarded(lua)).arg(2 + declared.len()).arg(&self.keys);
        declared.iter().for_each(|key| push(&mut script, key));
        script.arg(&self.pass.fence.epoch).arg(self.purge_epoch).arg(self.pass.version);
        script
    }

    pub async fn verdict(&self, script: Cmd) -> Result<Passage, Fault> {
        self.read(&self.node.ask_one::<String>(script).await?).await
    }

    /// What a script's answer means.
    pub async fn read(&self, verdict: &str) -> Result<Passage, Fault> {
        match verdict {
            "done" => Ok(Passage::Done),
            "behind" => Ok(Passage::Behind),
            "evicted" => Err(evicted(self.node)),
            _ => Err(fallen(self.node).await),
        }
    }
}

pub(super) fn evicted(node: &Node) -> Fault {
    let message = format!("{} evicted a large value while it was being built", node.address);
    let help = "raise `maxmemory`: the old and the new value have to fit together";
    Fault::Final(Error::passing(message).help(help))
}

/// Why `node` lacks a job's fence.
pub(super) async fn fallen(node: &Node) -> Fault {
    let (address, stats) = (&node.address, super::survey::info(node, "stats").await);
    let evicted = stats.ok().flatten().and_then(|mut stats| stats.remove("evicted_keys"));
    Fault::Final(match evicted.filter(|count| count != "0") {
            Some(count) => Error::passing(format!(
                "{address} lost this run's fence, most likely because it is out of memory: it has evicted {count} keys"
            ))
            .help("raise `maxmemory`; `preheat plan` shows how much the jobs need"),
            None => Error::passing(format!(
                "{address} lost this run's fence: it was flushed or restarted, or another process took the job over"
            ))
            .help("run the job again; the daemon does so by itself"),
        })
}

fn words(command: &Cmd) -> impl Iterator<Item = &[u8]> {
    command.args_iter().filter_map(|word| match word {
        Arg::Simple(word) => Some(word),
        _ => None,
    })
}
