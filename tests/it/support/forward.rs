//! A port that leads to a server from some moment on, and whose connections can be broken.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::thread::spawn;

use super::process::free_port;

pub struct Forward {
    /// The server's URL, with the port that refuses connections until it is opened.
    pub url: String,
    ports: (u16, u16),
    clients: Arc<Mutex<Vec<Weak<TcpStream>>>>,
    /// A connection carries nothing once this has changed.
    era: Arc<AtomicU64>,
}

impl Forward {
    pub fn to(url: &str) -> Self {
        let mut url = url::Url::parse(url).unwrap();
        let ports = (free_port(), url.port().unwrap());
        url.set_port(Some(ports.0)).unwrap();
        Self { url: url.into(), ports, clients: Arc::default(), era: Arc::default() }
    }

    pub fn open(&self) {
        let (listener, target) =
            (TcpListener::bind(("127.0.0.1", self.ports.0)).unwrap(), self.ports.1);
        let (clients, era) = (self.clients.clone(), self.era.clone());
        spawn(move || {
            for client in listener.incoming().flatten().map(Arc::new) {
                let Ok(server) = TcpStream::connect(("127.0.0.1", target)).map(Arc::new) else {
                    continue;
                };
                clients.lock().unwrap().push(Arc::downgrade(&client));
                for (from, to) in [(client.clone(), server.clone()), (server, client)] {
                    let (era, born) = (era.clone(), era.load(Relaxed));
                    spawn(move || carry(&from, &to, || era.load(Relaxed) == born));
                }
            }
        });
    }

    /// Closes the connections that there are.
    pub fn cut(&self) {
        for client in self.clients.lock().unwrap().drain(..).filter_map(|client| client.upgrade()) {
            _ = client.shutdown(Shutdown::Both);
        }
    }

    /// Leaves the connections that there are half-open: neither end hears of the other again.
    pub fn mute(&self) {
        self.era.fetch_add(1, Relaxed);
    }
}

fn carry(mut from: &TcpStream, mut to: &TcpStream, is_whole: impl Fn() -> bool) {
    _ = to.set_nodelay(true);
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if is_whole() && to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    if is_whole() {
        _ = to.shutdown(Shutdown::Both);
    }
}
