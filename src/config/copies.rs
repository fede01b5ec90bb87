//! A job with several caches, as one copy for each.

use std::collections::HashMap;
use std::sync::Arc;

use crate::model::Job;

/// For each job that has several caches, the name and the address of each but the first.
pub(super) type OtherCaches = HashMap<String, Vec<(String, String)>>;

/// Each of `jobs`, followed by a copy for each of its `other_caches`. A copy goes by those that
/// it comes `after` and is guarded by in its own cache, where they have one there.
pub(super) fn add(jobs: Vec<Job>, other_caches: &OtherCaches) -> Vec<Arc<Job>> {
    let name_in = |job: &String, cache: &str| match other_caches.get(job) {
        Some(others) if others.iter().any(|(other, _)| other == cache) => Job::name_in(job, cache),
        _ => job.clone(),
    };
    let mut all = Vec::new();
    for job in jobs {
        let others = other_caches.get(&job.name).into_iter().flatten().cloned();
        let others = Vec::from_iter(others.map(|(cache, cache_address)| Job {
            cache,
            cache_address,
            ..job.clone()
        }));
        for mut copy in [job].into_iter().chain(others) {
            let guard = copy.lookup.iter_mut().filter_map(|lookup| lookup.guard.as_mut());
            guard
                .chain(&mut copy.after)
                .chain([&mut copy.name])
                .for_each(|name| *name = name_in(name, &copy.cache));
            all.push(Arc::new(copy));
        }
    }
    all
}
