//! Which server has a key, by the consistent hashing of libmemcached.

use md5::{Digest, Md5};

use crate::config::{Hashing, HostPort, MemcachedPool};

pub(super) struct Ring {
    hashing: Hashing,
    /// Sorted, each with the index of its server.
    points: Vec<(u32, usize)>,
}

impl Ring {
    pub fn new(MemcachedPool { servers, hashing }: &MemcachedPool) -> Self {
        let (mut points, count) = (Vec::new(), servers.len() as f32);
        // libmemcached works this out in single precision, and so gets 39 for some numbers of servers.
        let digests = (1.0 / count * 160.0 / 4.0 * count).floor() as usize;
        for (index, server) in servers.iter().enumerate() {
            let hashes: Vec<_> = match hashing {
                Hashing::KetamaWeighted => {
                    (0..digests).flat_map(|number| md5(name(server, number).as_bytes())).collect()
                }
                Hashing::Ketama => {
                    (0..100).map(|number| one_at_a_time(name(server, number).as_bytes())).collect()
                }
            };
            points.extend(hashes.into_iter().map(|hash| (hash, index)));
        }
        points.sort_unstable();
        Self { hashing: *hashing, points }
    }

    /// The index of the server.
    pub fn server(&self, key: &[u8]) -> usize {
        let hash = match self.hashing {
            Hashing::KetamaWeighted => md5(key)[0],
            Hashing::Ketama => one_at_a_time(key),
        };
        self.points[self.points.partition_point(|(point, _)| *point < hash) % self.points.len()].1
    }
}

fn name((host, port): &HostPort, number: usize) -> String {
    if *port == MemcachedPool::PORT {
        format!("{host}-{number}")
    } else {
        format!("{host}:{port}-{number}")
    }
}

fn md5(bytes: &[u8]) -> [u32; 4] {
    let digest = Md5::digest(bytes);
    [0, 4, 8, 12]
        .map(|at| u32::from_le_bytes([digest[at], digest[at + 1], digest[at + 2], digest[at + 3]]))
}

/// Bob Jenkins's hash. libmemcached feeds it C's `char`, which has a sign on x86.
fn one_at_a_time(bytes: &[u8]) -> u32 {
    let mix = |hash: u32, left: u32, right: u32| {
        let sum = hash.wrapping_add(hash << left);
        sum ^ sum >> right
    };
    let hash = bytes
        .iter()
        .fold(0_u32, |hash, byte| mix(hash.wrapping_add(*byte as std::ffi::c_char as u32), 10, 6));
    let hash = mix(hash, 3, 11);
    hash.wrapping_add(hash << 15)
}
