//! Why something failed, what to do about it, and whether trying again can help.

use std::fmt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whether the same attempt can succeed later without anyone changing anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// A lost connection, a full cache, a timeout.
    Passing,
    /// Bad SQL, a wrong password, rows that do not fit the job.
    Permanent,
}

/// A failure, worded for the operator. It never holds a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub message: String,
    pub help: Option<String>,
    pub retry: Retry,
}

impl Error {
    pub fn new(retry: Retry, message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), help: None, retry }
    }

    pub fn passing(message: impl fmt::Display) -> Self {
        Self::new(Retry::Passing, message)
    }

    pub fn permanent(message: impl fmt::Display) -> Self {
        Self::new(Retry::Permanent, message)
    }

    /// Adds the remedy.
    #[must_use]
    pub fn help(mut self, help: impl fmt::Display) -> Self {
        self.help = Some(help.to_string());
        self
    }

    /// For a message that is worded to follow its `subject`.
    #[must_use]
    pub fn after(mut self, subject: impl fmt::Display) -> Self {
        self.message = format!("{subject} {}", self.message);
        self
    }

    /// Says where it happened, as in ``source `shop`: …``.
    #[must_use]
    pub fn within(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
