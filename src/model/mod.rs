//! The nouns of preheat and the decisions about them. Nothing here does I/O or reads a clock.

mod access;
mod cron;
mod entries;
mod error;
mod event;
mod expiry;
mod filter;
mod history;
mod hold;
mod input;
mod job;
pub mod json;
mod key_query;
mod lineage;
mod lookup;
mod pages;
mod peak;
mod proxy;
mod purge;
mod query;
mod render;
mod report;
mod rows;
mod sample;
mod schedule;
mod shape;
mod table;
mod template;
mod tracking;
mod window;
pub mod words;

pub use access::{Access, HostLimits, host_of, path_of, web_url, without_query};
pub use cron::Cron;
pub use entries::{Entries, Entry, Found};
pub use error::{Error, Result, Retry};
pub use event::{Changed, Event, Notice, Reason, Scope};
pub use expiry::{Expiry, Ttl};
pub use filter::{Bits, Filter, FilterReport, Format, Shape};
pub use history::{Filled, History, LastRun, Loss, Place, Settled};
pub use hold::{Hold, HoldFor, Removal, Verdict};
pub use input::{Field, Input, JsonInput, JsonPath, Next, Sitemap, Whole};
pub use job::{Job, KeyType, RedisType};
pub use key_query::KeyQuery;
pub use lineage::{Lineage, Rivalry};
pub use lookup::{Backup, Lookup, Twin, body, same_columns};
pub use pages::{PageReport, Pages, UrlTemplate, tagged_url, url_starts_with, url_tag};
pub use peak::{Begins, Occasion, Peak};
pub use proxy::{Proxy, ProxyPurge};
pub use purge::{Actor, Errand, Mode, Purge, Purged, Reach, Role, Selector, tagging};
pub use query::{Dialect, Query, with_variables};
pub use render::{Mismatch, Renderer, columns_named};
pub use report::{Counts, Report, Status, Trigger};
pub use rows::{Cell, Kind, Row, Rows};
pub use sample::Sample;
pub use schedule::{Beat, Pause, Schedule};
pub use shape::foreign_shape;
pub use table::{Table, looks_secret};
pub use template::Template;
pub use tracking::{Cursor, Followed, Method, Route, Span, TableName, Touched, Tracking};
pub use window::{Bound, Mark, Window};
pub use words::Words;

/// A wall-clock instant.
pub type Time = chrono::DateTime<chrono::Utc>;

/// Of `known`, the name that `typed` is most likely a misspelling of.
pub fn closest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    known
        .into_iter()
        .map(|name| (strsim::damerau_levenshtein(&typed, &name.to_lowercase()), name))
        .filter(|(distance, name)| *distance <= name.len().div_ceil(3))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, name)| name)
}
