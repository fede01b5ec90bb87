//! Rows as every source delivers them: each cell is its final text, and a kind that tells how
//! that text goes into JSON. Whatever is particular to a database ends before here.

use super::Words;

/// How a cell's bytes go into JSON. In a template or a hash they always go as they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Null,
    /// Valid JSON already: a number, a boolean, an array or a document.
    Json,
    /// UTF-8, to be quoted.
    Text,
    /// Anything, to be base64.
    Bytes,
}

#[derive(Clone, Copy, Debug)]
pub struct Cell<'a> {
    pub kind: Kind,
    pub bytes: &'a [u8],
}

/// Some consecutive rows of one query.
#[derive(Clone, Debug)]
pub struct Rows {
    width: usize,
    /// With this many cells it is full, however small they are.
    most_cells: usize,
    cells: Words,
    kinds: Vec<Kind>,
}

impl Rows {
    /// Large enough that passing rows between tasks costs nothing, small enough to stay in L2.
    const FULL: usize = 128 * 1024;

    pub fn new(width: usize, most_rows: usize) -> Self {
        Self {
            width,
            most_cells: width.saturating_mul(most_rows),
            cells: Words::default(),
            kinds: Vec::new(),
        }
    }

    /// Adds the cell that `write` appends to the buffer and names the kind of.
    #[inline]
    pub fn push(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Kind) {
        let kind = self.cells.write(write);
        self.kinds.push(kind);
    }

    /// About how many bytes of memory it takes.
    pub fn size(&self) -> usize {
        self.cells.size() + self.cells.len() * size_of::<usize>()
    }

    pub fn is_full(&self) -> bool {
        self.size() >= Self::FULL || self.kinds.len() >= self.most_cells
    }

    /// Moves the rows out, and leaves room for as many again.
    #[must_use]
    pub fn take(&mut self) -> Self {
        let kinds = Vec::with_capacity(self.kinds.len());
        let next = Self { cells: self.cells.like(), kinds, ..*self };
        std::mem::replace(self, next)
    }

    pub fn retain(&mut self, keep: impl Fn(Row<'_>) -> bool) {
        let all = self.take();
        for cell in all
            .iter()
            .filter(|row| keep(*row))
            .flat_map(|row| (0..all.width).map(move |column| row.cell(column)))
        {
            self.cells.push(cell.bytes);
            self.kinds.push(cell.kind);
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Row<'_>> {
        let count = self.kinds.len().checked_div(self.width).unwrap_or(0);
        (0..count).map(|row| Row { rows: self, first: row * self.width })
    }
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    rows: &'a Rows,
    first: usize,
}

impl<'a> Row<'a> {
    #[inline]
    pub fn cell(&self, column: usize) -> Cell<'a> {
        let index = self.first + column;
        Cell { kind: self.rows.kinds[index], bytes: self.rows.cells.get(index) }
    }
}
