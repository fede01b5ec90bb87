//! The fence: how a cache refuses writes from a run that is no longer the job's writer.
//!
//! Closing a connection is no such guard. A batch that timed out, or that a frozen process had
//! ready, can land at any later time. So each run puts a random epoch on every primary, and each
//! of its batches takes effect only if that epoch is still there.

use redis::{Arg, Cmd, Value, cmd, pipe};

use super::Cache;
use super::fault::Fault;
use super::node::{Node, command, push};
use crate::model::{Error, Result};

const RAISE: &str = include_str!("raise.lua");
const COMMIT: &str = concat!(include_str!("fence.lua"), include_str!("commit.lua"));

/// One run's right to write a job's keys.
pub struct Fence {
    key: String,
    pub(super) epoch: String,
}

/// What a batch does to the server's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Growth {
    Grows,
    /// It has to work on a full server too, which refuses any transaction.
    Shrinks,
}

impl Cache {
    /// Shuts out every earlier run of `job`. The caller must confirm its lease *after* this, or
    /// it could be shutting out a later run.
    pub async fn raise_fence(&self, job: &str) -> Result<Fence> {
        let fence = &Fence {
            key: format!("{}:fence:{job}", self.namespace),
            epoch: format!("{:032x}", fastrand::u128(..)),
        };
        self.retrying(|topology| async move { topology.confirm().await }).await?;
        self.everywhere(|node| async move {
            let raise =
                cmd("EVAL").arg(RAISE).arg(1).arg(fence.key(&node)).arg(&fence.epoch).take();
            node.ask_one::<()>(raise).await
        })
        .await?;
        Ok(Fence { key: fence.key.clone(), epoch: fence.epoch.clone() })
    }
}

impl Fence {
    pub(super) fn key(&self, node: &Node) -> String {
        node.tag.as_ref().map_or_else(|| self.key.clone(), |tag| format!("{}:{tag}", self.key))
    }

    /// Runs `commands`, which touch `keys`, as one step, if the fence stands.
    pub(super) async fn pass(
        &self,
        node: &Node,
        growth: Growth,
        keys: &[&[u8]],
        commands: Vec<Cmd>,
    ) -> Result<(), Fault> {
        if commands.is_empty() {
            return Ok(());
        }
        let mut transaction = pipe();
        transaction.cmd("MULTI");
        commands.into_iter().for_each(|command| _ = transaction.add_command(command));
        transaction.cmd("EXEC");
        if node.is_single() {
            match self.by_transaction(node, &transaction).await {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(Fault::Busy(_)) if growth == Growth::Shrinks => {}
                Err(fault) => return Err(fault),
            }
        }
        let commands: Vec<_> = transaction.cmd_iter().skip(1).take(transaction.len() - 2).collect();
        self.by_script(node, growth, keys, &commands).await
    }

    /// The cheap way, which a Cluster does not allow. Returns `false` if the fence was touched
    /// in the moment between the look and the commit.
    async fn by_transaction(
        &self,
        node: &Node,
        transaction: &redis::Pipeline,
    ) -> Result<bool, Fault> {
        let mut link = node.link().await?;
        let mut look = pipe();
        look.cmd("WATCH").arg(&self.key).cmd("ZSCORE").arg(&self.key).arg(&self.epoch);
        let replies = link.ask(&look).await?;
        replies.iter().try_for_each(|reply| node.check(reply))?;
        if replies.last() == Some(&Value::Nil) {
            return Err(fallen(node));
        }
        let replies = link.ask(transaction).await?;
        replies.iter().try_for_each(|reply| node.check(reply))?;
        link.release();
        Ok(replies.last() != Some(&Value::Nil))
    }

    async fn by_script(
        &self,
        node: &Node,
        growth: Growth,
        keys: &[&[u8]],
        commands: &[&Cmd],
    ) -> Result<(), Fault> {
        let words = || commands.iter().flat_map(|command| words(command));
        let mut script =
            command("EVAL", words().count() + commands.len(), words().map(<[u8]>::len).sum());
        // A Cluster refuses declared keys of several slots, yet lets a script touch them.
        let declared = if node.is_single() { keys } else { &[] };
        script.arg(COMMIT).arg(1 + declared.len()).arg(self.key(node));
        declared.iter().for_each(|key| push(&mut script, key));
        script.arg(&self.epoch).arg(growth == Growth::Grows);
        for command in commands {
            script.arg(command.args_iter().len());
            self::words(command).for_each(|word| push(&mut script, word));
        }
        node.ask_one::<Option<()>>(script).await?.ok_or_else(|| fallen(node))
    }
}

pub(super) fn fallen(node: &Node) -> Fault {
    let message = format!(
        "{} lost this run's fence: it was flushed, restarted or is evicting new keys, \
         or another process took the job over",
        node.address
    );
    Fault::Final(Error::passing(message).help("run the job again; the daemon does so by itself"))
}

fn words(command: &Cmd) -> impl Iterator<Item = &[u8]> {
    command.args_iter().filter_map(|word| match word {
        Arg::Simple(word) => Some(word),
        _ => None,
    })
}
