//! The stream and the channel of invalidation events.

use redis::cmd;

use super::Redis;
use crate::model::Result;

const PUBLISH: &str = include_str!("publish.lua");
/// About how many events the stream keeps. Large ones shorten it, to bound its memory.
const KEPT: usize = 10_000;
const KEPT_IF_LARGE: usize = 500;
const LARGE: usize = 2048;

impl Redis {
    /// Appends and publishes those of `events`, each a version and its JSON, that the stream lacks.
    /// Returns the highest version that the stream had before.
    pub async fn publish(&self, events: &[(i64, &str)]) -> Result<i64> {
        let stream = &format!("{}:invalidations", self.namespace);
        let kept =
            if events.iter().any(|(_, json)| json.len() > LARGE) { KEPT_IF_LARGE } else { KEPT };
        self.at_home(stream.as_bytes(), |node| async move {
            node.ask_one(cmd("EVAL").arg(PUBLISH).arg(1).arg(stream).arg(kept).arg(events).take())
                .await
        })
        .await
    }
}
