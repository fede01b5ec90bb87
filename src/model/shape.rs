//! Telling a stale value of a job's from a value that something else wrote in its own format.
//!
//! Overwriting the second kind would break whatever reads it, so a first run refuses to.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;

use super::{Entry, Found, Job, KeyType, Renderer};

/// What `found` is, if it has another shape than `entry`, as words that follow "holds".
pub fn foreign_shape(
    job: &Job,
    renderer: &Renderer,
    entry: Entry<'_>,
    found: &Found,
) -> Option<String> {
    let theirs = match found {
        Found::Nothing | Found::Same => return None,
        Found::OtherType => return Some("a value of another Redis type".into()),
        Found::Other(parts) => parts,
    };
    let stride = job.key_type.stored_as().stride();
    let (ours, sample) = (entry.part(stride - 1), theirs.get(stride - 1)?);
    match job.key_type {
        KeyType::Hash => {
            let extra = theirs.iter().step_by(2).find(|name| !renderer.has_field(name))?;
            Some(format!("a hash with the field `{:.60}`", String::from_utf8_lossy(extra)))
        }
        KeyType::Array => serde_json::from_slice::<Vec<IgnoredAny>>(sample)
            .is_err()
            .then(|| "something other than a JSON array".into()),
        // A template can make any text, but serializers such as Java's and pickle make none.
        _ if job.value.is_some() || job.pages.is_some() => (str::from_utf8(ours).is_ok()
            && str::from_utf8(sample).is_err())
        .then(|| "binary data".into()),
        _ => {
            let fields = |json| serde_json::from_slice::<BTreeMap<String, IgnoredAny>>(json).ok();
            let ours = fields(ours)?;
            let Some(theirs) = fields(sample) else {
                return Some("something other than a JSON object".into());
            };
            let extra = theirs.keys().find(|name| !ours.contains_key(*name))?;
            Some(format!("a JSON object with the field `{extra:.60}`"))
        }
    }
}
