//! One Memcached server, and the few connections that all jobs share to it.

use std::collections::VecDeque;
use std::time::Duration;

use async_memcached::{Client, ErrorKind, Status};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use crate::cache::{NodeId, PATIENCE};
use crate::config::HostPort;
use crate::model::{Error, Result, Retry};

const CONNECTIONS: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Server {
    pub address: String,
    permits: Semaphore,
    /// The connections that are not in use, to be used in turn, and what tells them from those before a failure.
    idle: Mutex<(NodeId, VecDeque<Client>)>,
}

impl Server {
    pub fn new((host, port): &HostPort) -> Self {
        let idle = Mutex::new((NodeId::new(), VecDeque::new()));
        Self { address: format!("{host}:{port}"), permits: Semaphore::new(CONNECTIONS), idle }
    }

    pub fn id(&self) -> NodeId {
        self.idle.lock().0
    }

    /// Has `work` use a connection and hand it back. After a passing fault it does so again, with
    /// the waits of `backoff`.
    pub async fn call<T, F>(&self, backoff: &[Duration], work: impl Fn(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<(Client, T)>>,
    {
        let (began, mut backoff) = (Instant::now(), backoff.iter());
        loop {
            let error = match self.attempt(&work).await {
                Ok(outcome) => return Ok(outcome),
                Err(error) => error,
            };
            if error.retry == Retry::Passing {
                *self.idle.lock() = (NodeId::new(), VecDeque::new());
            }
            match backoff
                .next()
                .filter(|_| error.retry == Retry::Passing && began.elapsed() < PATIENCE)
            {
                Some(wait) => sleep(*wait).await,
                None => return Err(error.within(&self.address)),
            }
        }
    }

    async fn attempt<T, F>(&self, work: impl Fn(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<(Client, T)>>,
    {
        let _permit = self.permits.acquire().await;
        let idle = self.idle.lock().1.pop_front();
        let working = async {
            match idle {
                Some(client) => work(client).await,
                None => work(Client::new(format!("tcp://{}", self.address)).await?).await,
            }
        };
        let (client, outcome) = timeout(TIMEOUT, working)
            .await
            .map_err(|_| Error::passing("no answer within 10s"))??;
        self.idle.lock().1.push_back(client);
        Ok(outcome)
    }
}

impl From<async_memcached::Error> for Error {
    fn from(error: async_memcached::Error) -> Self {
        const NEEDED: &str = "it has to be Memcached 1.6 or later, without a password or TLS";
        let async_memcached::Error::Protocol(status) = error else {
            return Self::passing(error).help("check that it is up");
        };
        match status {
            Status::Error(ErrorKind::Server(text)) if text.contains("too large") => {
                Self::permanent("the value is larger than Memcached's items").help(
                    "they hold 1 MB unless it is started with a larger `-I`; or cache fewer rows or columns",
                )
            }
            Status::Error(ErrorKind::Server(text)) => Self::passing(text),
            Status::Error(ErrorKind::Protocol(_)) => {
                Self::permanent("its answer is not one that Memcached gives").help(NEEDED)
            }
            status => Self::permanent(format!("it answered `{status}`")).help(NEEDED),
        }
    }
}
