//! A Memcached of one's own, and a plain client to see what is in it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;

use super::process::{Server, folder, free_port, program, unprivileged};

pub struct Memcached {
    pub server: Server,
    pub address: String,
}

impl Memcached {
    pub fn start() -> Self {
        Self::with_megabytes(512)
    }

    pub fn with_megabytes(memory: u32) -> Self {
        let port = free_port().to_string();
        let mut run = Command::new(program(&["memcached"]));
        run.args(["-l", "127.0.0.1", "-t", "1", "-m", &memory.to_string(), "-p", &port]);
        let (server, address) =
            (Server::start(unprivileged(folder()), "KILL", &run), format!("127.0.0.1:{port}"));
        server.wait_until(|| TcpStream::connect(&address).is_ok());
        Self { server, address }
    }

    /// The lines of the answer to `command`, as they are needed.
    pub fn ask(&self, command: &str) -> impl Iterator<Item = String> + use<> {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.write_all(format!("{command}\r\n").as_bytes()).unwrap();
        BufReader::new(stream).lines().map(Result::unwrap)
    }

    pub fn get(&self, key: &str) -> Option<String> {
        let mut lines = self.ask(&format!("get {key}"));
        lines.next().filter(|line| line != "END").and_then(|_| lines.next())
    }
}
