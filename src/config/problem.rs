//! What is wrong with a configuration, and where.
//!
//! A problem points at its line and never quotes it: the line may hold a password.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use crate::model::{Error, Retry};

#[derive(Clone, Debug, Serialize)]
pub struct Problem {
    pub level: Level,
    pub message: String,
    #[serde(flatten)]
    pub location: Option<Location>,
    pub help: Option<String>,
    /// `Passing` if it is only that a secret is not to be had here.
    #[serde(skip)]
    pub retry: Retry,
}

impl Problem {
    pub fn new(level: Level, error: Error, location: Option<Location>) -> Self {
        Self { level, message: error.message, location, help: error.help, retry: error.retry }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Error,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Location {
    pub file: PathBuf,
    pub line: usize,
    pub column: usize,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.file.display(), self.line, self.column)
    }
}

/// The problems found so far, and the place of each setting, for those that only a connection
/// will show.
#[derive(Default)]
pub(super) struct Problems {
    found: RefCell<Vec<Problem>>,
    locations: RefCell<HashMap<String, Location>>,
}

impl Problems {
    pub fn add(&self, problem: Problem) {
        self.found.borrow_mut().push(problem);
    }

    pub fn is_empty(&self) -> bool {
        self.found.borrow().is_empty()
    }

    pub fn error(&self, error: Error, location: Option<Location>) {
        self.add(Problem::new(Level::Error, error, location));
    }

    /// Notes where `path` stands, and returns where it stood already, if it did.
    pub fn locate(&self, path: String, location: Location) -> Option<Location> {
        self.locations.borrow_mut().insert(path, location)
    }

    pub fn take_locations(&self) -> HashMap<String, Location> {
        self.locations.take()
    }

    pub fn into_sorted(self) -> Vec<Problem> {
        let mut all = self.found.into_inner();
        all.sort_by(|a, b| a.location.cmp(&b.location));
        // The jobs of one `for_each` have their mistakes in common.
        let mut met = hashbrown::HashSet::new();
        all.retain(|Problem { message, location, .. }| {
            let gist = message.split_once("`: ").map_or(&**message, |(_, gist)| gist);
            location.as_ref().is_none_or(|at| met.insert((at.to_string(), gist.to_owned())))
        });
        all
    }
}
