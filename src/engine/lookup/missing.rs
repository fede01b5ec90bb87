//! Remembering that a key has no row.

use std::collections::HashMap;

use crate::engine::guard::Want;
use crate::engine::writer::{Target, Writer};
use crate::model::{Entries, Lookup, RedisType, Result, Ttl, Words};

impl Writer<'_> {
    /// Takes out the keys that only readers want and that the cache can answer by now.
    pub(in crate::engine) async fn drop_served(
        &self,
        lookup: &Lookup,
        keys: &mut HashMap<Vec<u8>, Want>,
    ) -> Result<()> {
        let asked = Vec::from_iter(
            keys.iter().filter(|(_, want)| **want == Want::Serve).map(|(key, _)| key.clone()),
        );
        let names = Vec::from_iter(asked.iter().map(Vec::as_slice));
        let served = self.cache.exist_or_twin(&names, Some(&lookup.missing)).await?;
        asked
            .iter()
            .zip(served)
            .filter(|(_, served)| served.contains(&true))
            .for_each(|(key, _)| _ = keys.remove(key));
        Ok(())
    }

    pub(in crate::engine) async fn remember_missing(
        &self,
        lookup: &Lookup,
        keys: &[&[u8]],
    ) -> Result<()> {
        let ttl = Ttl::Millis(lookup.missing_ttl.as_millis() as u64);
        let markers = (Target::Markers(&lookup.missing), "");
        for (target, value) in [markers]
            .into_iter()
            .chain(lookup.missing_value.as_deref().map(|value| (Target::StandIns, value)))
        {
            let (mut entries, mut writes) = (Entries::default(), Vec::new());
            // What its template does not claim may be an application's to write.
            for key in keys.iter().filter(|key| target.twin().is_some() || self.job.key.claims(key))
            {
                let name = target.twin().and_then(|twin| twin.of(key));
                entries.push(|words| {
                    [name.as_deref().unwrap_or(key), value.as_bytes()]
                        .iter()
                        .for_each(|word| words.push(word))
                });
            }
            for entry in entries.iter() {
                writes.push(self.cache.prepare(RedisType::String, entry, ttl).await?);
            }
            self.commit(target, &writes, &Words::default()).await?;
        }
        Ok(())
    }
}
