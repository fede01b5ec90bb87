//! A port that leads to a shared server only from some moment on.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread::spawn;

use super::process::free_port;

pub struct Forward {
    /// The server's URL, with the port that refuses connections until it is opened.
    pub url: String,
    ports: (u16, u16),
}

impl Forward {
    pub fn to(url: &str) -> Self {
        let mut url = url::Url::parse(url).unwrap();
        let ports = (free_port(), url.port().unwrap());
        url.set_port(Some(ports.0)).unwrap();
        Self { url: url.into(), ports }
    }

    pub fn open(&self) {
        let (listener, target) =
            (TcpListener::bind(("127.0.0.1", self.ports.0)).unwrap(), self.ports.1);
        spawn(move || {
            for client in listener.incoming().map(Result::unwrap) {
                let server = TcpStream::connect(("127.0.0.1", target)).unwrap();
                let ends = [client, server].map(|end| (end.try_clone().unwrap(), end));
                let [(from_client, to_client), (from_server, to_server)] = ends;
                for (mut from, mut to) in [(from_client, to_server), (from_server, to_client)] {
                    to.set_nodelay(true).unwrap();
                    spawn(move || {
                        _ = std::io::copy(&mut from, &mut to);
                        _ = to.shutdown(Shutdown::Both);
                    });
                }
            }
        });
    }
}
