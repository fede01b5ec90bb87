//! A filter's items, kept until the end of the read shows how large it has to be.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::engine::scratch::{Scratch, Stretch};
use crate::model::words::unframe;
use crate::model::{Bits, Error, Result, Shape};

/// Bytes held in memory. The rest go to a file.
const BUDGET: usize = 16 * 1024 * 1024;
/// Each thread fills a filter of its own, as far as they fit into this many bytes together.
const COPIES: u64 = 128 * 1024 * 1024;
const MOST_THREADS: usize = 8;

#[derive(Default)]
pub(super) struct Items {
    pages: Vec<Page>,
    in_memory: usize,
    file: Scratch,
}

/// Framed items.
enum Page {
    Held(Vec<u8>),
    Written(Stretch),
}

impl Items {
    pub fn push(&mut self, framed: &[u8]) -> Result<()> {
        self.in_memory += framed.len();
        self.pages.push(if self.in_memory <= BUDGET {
            Page::Held(framed.to_vec())
        } else {
            Page::Written(self.file.write(framed)?)
        });
        Ok(())
    }

    /// Each is framed items.
    pub fn pages(&self) -> impl Iterator<Item = Result<Cow<'_, [u8]>>> {
        self.pages.iter().map(|page| self.read(page))
    }

    /// Hashing takes seconds, which the runtime's threads cannot spare.
    pub async fn into_bits(self: Arc<Self>, shape: Shape) -> Result<Bits> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads =
            cores.min(MOST_THREADS).min(self.pages.len()).min((COPIES / (shape.bits / 8)) as usize);
        let build = move || {
            let next = AtomicUsize::new(0);
            let fill = || {
                let mut bits = Bits::empty(shape);
                while let Some(page) = self.pages.get(next.fetch_add(1, Ordering::Relaxed)) {
                    bits.insert(unframe(&self.read(page)?));
                }
                Ok::<_, Error>(bits)
            };
            std::thread::scope(|scope| {
                let helpers: Vec<_> = (1..threads).map(|_| scope.spawn(fill)).collect();
                let mut bits = fill()?;
                for helper in helpers {
                    bits.merge(
                        &helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?,
                    );
                }
                Ok(bits)
            })
        };
        tokio::task::spawn_blocking(build).await.map_err(Error::permanent)?
    }

    fn read<'a>(&self, page: &'a Page) -> Result<Cow<'a, [u8]>> {
        match page {
            Page::Held(framed) => Ok(framed.into()),
            Page::Written(stretch) => {
                let mut framed = Vec::new();
                self.file.read(*stretch, &mut framed).map(|()| framed.into())
            }
        }
    }
}
