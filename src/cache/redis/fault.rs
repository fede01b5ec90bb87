//! What went wrong with one attempt, and whether another can do better.

use std::fmt::Display;

use redis::ServerError;

use crate::model::Error;

#[derive(Clone, Debug)]
pub(super) enum Fault {
    /// The connection, or what is known of the primaries, is no good: start both afresh.
    Link(Error),
    /// A slot is not where it was thought to be, or a failover is under way. The connections are still good.
    Moved(Error),
    /// The server cannot do it now.
    Busy(Error),
    /// Another attempt would end the same way.
    Final(Error),
}

impl Fault {
    pub fn into_error(self) -> Error {
        let (Self::Link(error) | Self::Moved(error) | Self::Busy(error) | Self::Final(error)) =
            self;
        error
    }

    pub fn moving(message: String) -> Self {
        Self::Moved(
            Error::passing(message)
                .help("a slot is moving; let the resharding end, or see `redis-cli --cluster fix`"),
        )
    }

    pub fn garbled() -> Self {
        Self::Link(Error::passing("the server's answer is not one that Redis gives"))
    }

    /// Of settings that no connection can be made with.
    pub fn unusable(address: impl Display, cause: impl Display) -> Self {
        let error = Error::permanent(format!("cannot connect to {address}: {cause}"));
        Self::Final(error.help("check the cache's `url` and `ca_file`"))
    }

    pub fn unreachable(address: impl Display, cause: impl Display) -> Self {
        if cause.to_string().contains("certificate") {
            return Self::unusable(address, cause);
        }
        let error = Error::passing(format!("cannot reach {address}: {cause}"));
        Self::Link(error.help("check that a Redis is up there; `url` says rediss:// for one with TLS, and for no other"))
    }

    /// A server that does not know `AUTH` repeats the password, so its words are not passed on.
    pub fn of_login(address: impl Display, error: &ServerError) -> Self {
        let (address, detail) = (address.to_string(), error.details().unwrap_or_default());
        let cause = match error.code() {
            "WRONGPASS" => "the user or the password is wrong",
            "ERR" if detail.contains("without any password") => "it takes no password",
            "ERR" if detail.to_uppercase().contains("AUTH") => "it takes no such login",
            _ => return Self::of_server(&address, error),
        };
        Self::of_reply(&address, "WRONGPASS", cause)
    }

    pub fn of_server(address: &str, error: &ServerError) -> Self {
        Self::of_reply(address, error.code(), error.details().unwrap_or_default())
    }

    /// Goes by words and not by codes, since an error inside a script is wrapped in `ERR`.
    fn of_reply(address: &str, code: &str, detail: &str) -> Self {
        let detail = detail.split(" script: ").next().unwrap_or(detail);
        let text = format!("{code} {detail}");
        let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
        let passing = || Error::passing(format!("{address} answered {text}"));
        let permanent = || Error::permanent(format!("{address} answered {text}"));
        if says(&["OOM "]) {
            let error = Error::passing(format!("{address} is out of memory: {text}"));
            Self::Busy(error.help("raise `maxmemory`; `preheat plan` shows how much the jobs need"))
        } else if says(&["NOAUTH", "WRONGPASS"]) {
            let detail = if code == "NOAUTH" { "it asks for a password" } else { detail };
            let error = Error::permanent(format!("authentication failed at {address}: {detail}"));
            Self::Final(error.help("check the cache's `username` and `password`"))
        } else if says(&["NOPERM", "ACL failure", "can't run this command", "can't access"]) {
            Self::Final(permanent().help("grant the user what docs/caches.md lists"))
        } else if says(&["unknown command", "DB index", "SELECT is not allowed"]) {
            Self::Final(
                permanent().help("check the cache's `url`; it needs Redis 6.2 or later, or Valkey"),
            )
        } else if matches!(code, "ASK" | "MOVED" | "TRYAGAIN")
            || says(&["non local key", "non-local key", "TRYAGAIN", "hash slot is not stable"])
        {
            Self::moving(passing().message)
        } else if says(&["READONLY"]) {
            Self::Link(passing().help("point the cache's `url` at the primary"))
        } else {
            Self::Link(passing())
        }
    }
}
