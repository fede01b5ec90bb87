//! A port that leads to a server as a network would: late, and as wide as loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::sync_channel;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

/// Each way. Waking up takes the rest of half a millisecond.
const DELAY: Duration = Duration::from_micros(400);

pub fn port_to(server: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(("127.0.0.1", server)).unwrap();
            carry(client.try_clone().unwrap(), server.try_clone().unwrap());
            carry(server, client);
        }
    });
    port
}

fn carry(mut from: TcpStream, mut to: TcpStream) {
    to.set_nodelay(true).unwrap();
    let (wire, arrivals) = sync_channel(64);
    spawn(move || {
        let mut buffer = vec![0; 1 << 18];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && wire.send((Instant::now() + DELAY, buffer[..length].to_vec())).is_ok()
        {}
    });
    spawn(move || {
        _ = arrivals.into_iter().try_for_each(|(due, bytes): (Instant, Vec<u8>)| {
            sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)
        });
        _ = to.shutdown(Shutdown::Both);
    });
}
