//! The demo's private Redis.

use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::model::{Error, Result};

/// Each server that will do, and its client.
const PROGRAMS: [(&str, &str); 2] =
    [("redis-server", "redis-cli"), ("valkey-server", "valkey-cli")];

pub(super) struct Server {
    pub port: u16,
    pub client: &'static str,
    process: Child,
}

impl Server {
    pub async fn start(folder: &Path, port: u16) -> Result<Self> {
        let log = folder.join("redis.log");
        for (program, client) in PROGRAMS {
            let spawned = Command::new(program)
                .args([
                    "--bind",
                    "127.0.0.1",
                    "--port",
                    &port.to_string(),
                    "--save",
                    "",
                    "--logfile",
                ])
                .arg(&log)
                .current_dir(folder)
                .stdin(Stdio::null())
                // Ctrl-C is for the daemon, which needs its cache until it has drained.
                .process_group(0)
                .kill_on_drop(true)
                .spawn();
            match spawned {
                Ok(process) => return Self { port, client, process }.ready(program, &log).await,
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => {
                    return Err(Error::permanent(format!("cannot start {program}: {error}")));
                }
            }
        }
        Err(Error::permanent("the demo needs redis-server or valkey-server on the PATH")
            .help("run `apt-get install redis-server` or `brew install redis`"))
    }

    async fn ready(mut self, program: &str, log: &Path) -> Result<Self> {
        for _ in 0..1000 {
            if TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await.is_ok() {
                return Ok(self);
            } else if !matches!(self.process.try_wait(), Ok(None)) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let log = std::fs::read_to_string(log).unwrap_or_default();
        Err(Error::permanent(format!(
            "{program} did not start: {}",
            log.lines().last().unwrap_or("it said nothing")
        )))
    }

    /// The accident that preheat is there for.
    pub async fn flush(&self) -> Result<()> {
        let flushing = async {
            let mut redis = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await?;
            redis.write_all(b"FLUSHALL\r\n").await?;
            redis.read_u8().await
        };
        flushing.await.map(drop).map_err(|error| Error::permanent(error).within("the demo's Redis"))
    }

    pub async fn stop(mut self) {
        _ = self.process.kill().await;
    }
}
