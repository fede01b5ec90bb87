//! One primary, and the few connections that all jobs share to it.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{
    Arg, AsyncConnectionConfig, Cmd, FromRedisValue, Pipeline, RedisConnectionInfo, Value,
};
use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Connection, Replies};
use super::dialer::Dialer;
use super::fault::Fault;
use crate::cache::NodeId;
use crate::model::Error;

const ANCHOR: &str = include_str!("anchor.lua");

/// Enough to keep Redis's one thread busy. Any more would only queue ahead of the readers.
const CONNECTIONS: usize = 4;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

/// What a server is in its deployment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Seat {
    Single,
    /// A Cluster's primary. preheat's own keys on it have the lowest number that is in one of its
    /// slots as their hash tag, which few moves of a slot change.
    Anchored {
        number: u32,
        guard: String,
    },
    /// A Cluster's node that has no slot yet, and so no fence.
    Slotless,
}

impl Seat {
    /// So many lower numbers are looked at by each script. With a few primaries, that is all.
    const GUARDED: u32 = 64;

    pub fn anchored(namespace: &str, number: u32) -> Self {
        let guard = format!(
            "local own, below = '{namespace}:state:', {}\n{ANCHOR}",
            number.min(Self::GUARDED)
        );
        Self::Anchored { number, guard }
    }
}

pub(super) struct Node {
    pub id: NodeId,
    pub address: String,
    pub seat: Seat,
    /// Whether each command goes with `ASKING`, for keys of a slot that it is importing.
    asks: bool,
    /// Ends every wait for it, once it is no longer a primary.
    pub retired: CancellationToken,
    pub has_msetex: bool,
    dialer: Dialer,
    permits: Semaphore,
    /// They are used in turn. So the daemon's watch keeps each from being closed as idle, which
    /// could not be told from a restart.
    idle: Mutex<VecDeque<Connection>>,
    shared: OnceCell<(MultiplexedConnection, AbortOnDropHandle<()>)>,
}

impl Node {
    pub fn new(dialer: Dialer, seat: Seat) -> Self {
        Self {
            id: NodeId::new(),
            address: dialer.address.to_string(),
            seat,
            asks: false,
            retired: CancellationToken::new(),
            has_msetex: false,
            dialer,
            permits: Semaphore::new(CONNECTIONS),
            idle: Mutex::default(),
            shared: OnceCell::new(),
        }
    }

    /// The same server, for the keys that another has already handed to it.
    pub fn importing(&self) -> Self {
        Self {
            id: self.id,
            asks: true,
            retired: self.retired.clone(),
            ..Self::new(self.dialer.clone(), self.seat.clone())
        }
    }

    /// Whether one command may name any keys. On a Cluster they would have to share a slot.
    pub fn is_single(&self) -> bool {
        self.seat == Seat::Single
    }

    /// The name of this primary's own copy of one of preheat's keys.
    pub fn local(&self, key: &str) -> String {
        match &self.seat {
            Seat::Anchored { number, .. } => format!("{key}:{{{number}}}"),
            Seat::Single | Seat::Slotless => key.to_owned(),
        }
    }

    pub fn stamp_key(&self, namespace: &str) -> String {
        self.local(&format!("{namespace}:state"))
    }

    pub fn mark_key(&self, namespace: &str) -> String {
        self.local(&format!("{namespace}:applied"))
    }

    /// `lua`, so that it fails if this primary's own keys have gone on to other names.
    pub fn guarded<'a>(&self, lua: &'a str) -> Cow<'a, str> {
        match &self.seat {
            Seat::Anchored { guard, .. } => format!("{guard}{lua}").into(),
            Seat::Single | Seat::Slotless => lua.into(),
        }
    }

    /// The start of a call of a [`Self::guarded`] script.
    pub fn eval(&self, lua: &str) -> Cmd {
        redis::cmd("EVAL").arg(&*self.guarded(lua)).take()
    }

    pub fn unlink_own(&self, key: String) -> Cmd {
        match self.seat {
            Seat::Single => redis::cmd("UNLINK").arg(key).take(),
            _ => self.eval("return redis.call('UNLINK', KEYS[1])").arg(1).arg(key).take(),
        }
    }

    pub fn database(&self) -> i64 {
        self.dialer.database
    }

    /// The replies to `commands`, of which some may be errors.
    pub async fn ask(&self, commands: &Pipeline) -> Result<Vec<Value>, Fault> {
        self.ask_in_place(commands).await.map(Replies::into_values)
    }

    /// As [`Self::ask`], for replies that are only to be looked at.
    pub async fn ask_in_place(&self, commands: &Pipeline) -> Result<Replies, Fault> {
        let mut link = self.link().await?;
        let replies = link.ask_in_place(commands).await?;
        link.release();
        Ok(replies)
    }

    /// The replies to `commands`, or the first error among them.
    pub async fn ask_all<T: FromRedisValue>(&self, commands: &Pipeline) -> Result<Vec<T>, Fault> {
        self.ask(commands).await?.into_iter().map(|reply| self.parse(reply)).collect()
    }

    pub async fn ask_one<T: FromRedisValue>(&self, command: Cmd) -> Result<T, Fault> {
        let mut replies = self.ask_all(redis::pipe().add_command(command)).await?;
        replies.pop().ok_or_else(Fault::garbled)
    }

    /// The reply to a command that an ACL or a proxy may well refuse.
    pub async fn ask_if_allowed<T: FromRedisValue>(
        &self,
        command: Cmd,
    ) -> Result<Option<T>, Fault> {
        match self.ask(redis::pipe().add_command(command)).await?.pop() {
            Some(Value::ServerError(error)) if matches!(error.code(), "NOPERM" | "ERR") => Ok(None),
            reply => self.parse(reply.unwrap_or_default()).map(Some),
        }
    }

    pub fn parse<T: FromRedisValue>(&self, reply: Value) -> Result<T, Fault> {
        self.check(&reply)?;
        T::from_redis_value(reply).map_err(|_| Fault::garbled())
    }

    /// Fails at the first error in `reply`, which may be that of a transaction.
    pub fn check(&self, reply: &Value) -> Result<(), Fault> {
        match reply {
            Value::ServerError(error) => Err(Fault::of_server(&self.address, error)),
            Value::Array(replies) => replies.iter().try_for_each(|reply| self.check(reply)),
            _ => Ok(()),
        }
    }

    /// A connection that nobody else uses meanwhile, as `WATCH` requires.
    pub async fn link(&self) -> Result<Link<'_>, Fault> {
        let permit = self.permits.acquire().await.map_err(|_| Fault::garbled())?;
        let idle = self.idle.lock().pop_front();
        let connection = match idle {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        Ok(Link { node: self, connection, _permit: permit })
    }

    /// As [`Self::ask`], for readers who are waiting. They share one more connection, so that their
    /// commands travel together and wait for no run.
    pub async fn ask_shared(&self, commands: &Pipeline) -> Result<Vec<Value>, Fault> {
        if self.asks {
            return self.ask(commands).await;
        }
        let share = async || {
            let (stream, settings) = (self.connect().await?.stream, RedisConnectionInfo::default());
            let (settings, config) = (
                settings.set_skip_set_lib_name(),
                AsyncConnectionConfig::new().set_response_timeout(None),
            );
            let shared = MultiplexedConnection::new_with_config(&settings, stream, config).await;
            let (shared, driver) =
                shared.map_err(|error| Fault::unreachable(&self.address, error))?;
            Ok((shared, AbortOnDropHandle::new(tokio::spawn(driver))))
        };
        let mut shared = self.shared.get_or_try_init(share).await?.0.clone();
        let replies =
            self.within(RESPONSE_TIMEOUT, shared.send_packed_commands(commands, 0, commands.len()));
        replies.await?.map_err(|error| Fault::unreachable(&self.address, error))
    }

    /// Keeps the readers' connection from being closed as idle, if there is one.
    pub async fn ping_shared(&self) -> Result<(), Fault> {
        if self.shared.initialized() {
            self.ask_shared(redis::pipe().cmd("PING")).await?;
        }
        Ok(())
    }

    async fn connect(&self) -> Result<Connection, Fault> {
        self.within(CONNECT_TIMEOUT, self.dialer.connect()).await?
    }

    /// Waits for `work` that long, and only while this is a primary.
    async fn within<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Result<T, Fault> {
        let outcome = self.retired.run_until_cancelled(timeout(limit, work)).await;
        let outcome = outcome.ok_or_else(|| {
            Fault::Link(Error::passing(format!("{} is no longer a primary", self.address)))
        })?;
        outcome.map_err(|_| Fault::unreachable(&self.address, "timed out"))
    }
}

/// A borrowed connection. Unless it is released it is closed, since its state is then unknown.
pub(super) struct Link<'a> {
    node: &'a Node,
    connection: Connection,
    _permit: SemaphorePermit<'a>,
}

impl Link<'_> {
    pub async fn ask(&mut self, commands: &Pipeline) -> Result<Vec<Value>, Fault> {
        self.ask_in_place(commands).await.map(Replies::into_values)
    }

    async fn ask_in_place(&mut self, commands: &Pipeline) -> Result<Replies, Fault> {
        if !self.node.asks {
            return self.send(commands).await;
        }
        // Within a transaction, the first `ASKING` holds.
        let is_transaction = commands.cmd_iter().next().and_then(|first| first.args_iter().next())
            == Some(Arg::Simple(b"MULTI"));
        let (mut asking, mut is_own) = (Pipeline::new(), Vec::new());
        for (index, command) in commands.cmd_iter().enumerate() {
            if index == 0 || !is_transaction {
                asking.cmd("ASKING");
                is_own.push(false);
            }
            asking.add_command(command.clone());
            is_own.push(true);
        }
        let (mut replies, mut is_own) = (self.send(&asking).await?, is_own.into_iter());
        replies.retain(|| is_own.next() == Some(true));
        Ok(replies)
    }

    async fn send(&mut self, commands: &Pipeline) -> Result<Replies, Fault> {
        let replies =
            self.node.within(RESPONSE_TIMEOUT, self.connection.exchange(commands)).await?;
        replies.map_err(|error| Fault::unreachable(&self.node.address, error))
    }

    pub fn release(self) {
        self.node.idle.lock().push_back(self.connection);
    }
}

/// A command with room for `words` more arguments of `bytes` in all.
pub(super) fn command(name: &str, words: usize, bytes: usize) -> Cmd {
    // The slack is for the name, and for a key or a TTL that the caller did not count.
    let mut command = Cmd::with_capacity(words + 4, bytes + 48);
    command.arg(name);
    command
}

/// A command whose arguments are `keys`.
pub(super) fn command_over<'a>(name: &str, keys: impl Iterator<Item = &'a [u8]> + Clone) -> Cmd {
    let mut all = command(name, keys.size_hint().0, keys.clone().map(<[u8]>::len).sum());
    keys.for_each(|key| push(&mut all, key));
    all
}

/// Adds one argument, as it is.
#[inline]
pub(super) fn push(command: &mut Cmd, word: &[u8]) {
    redis::RedisWrite::write_arg(command, word);
}
