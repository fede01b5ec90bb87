//! The jobs' `after` settings, taken together.

use std::collections::HashMap;

use crate::model::{Error, Job, closest};

/// Raises each job's priority to that of the jobs that wait for it, or they would wait for all
/// that goes before it too. Returns the mistakes, each with the job whose `after` has it.
pub(super) fn settle(jobs: &mut [&mut Job], names: &[String]) -> Vec<(String, Error)> {
    for job in jobs.iter_mut() {
        job.after = job.after.iter().flat_map(|name| members(name, names)).collect();
    }
    let index: HashMap<_, _> = jobs.iter().enumerate().map(|(at, job)| (&job.name, at)).collect();
    let (mut mistakes, mut earlier) = (Vec::new(), Vec::new());
    let mut waiting = vec![0_usize; jobs.len()];
    for job in jobs.iter() {
        let known: Vec<_> = job.after.iter().filter_map(|name| index.get(name).copied()).collect();
        known.iter().for_each(|&other| waiting[other] += 1);
        earlier.push(known);
        for name in job.after.iter().filter(|name| !names.contains(name)) {
            let help =
                closest(name, names.iter().map(String::as_str).filter(|other| *other != job.name))
                    .map_or("name jobs of this configuration".into(), |it| {
                        format!("did you mean `{it}`?")
                    });
            let error = Error::permanent(format!("`after` names `{name}`, which is not defined"));
            mistakes.push((job.name.clone(), error.help(help)));
        }
    }

    // From the jobs that none waits for, backwards. What is never reached is in or before a cycle.
    let mut free: Vec<_> = (0..jobs.len()).filter(|&job| waiting[job] == 0).collect();
    while let Some(job) = free.pop() {
        for &other in &earlier[job] {
            jobs[other].priority = jobs[other].priority.max(jobs[job].priority);
            waiting[other] -= 1;
            free.extend((waiting[other] == 0).then_some(other));
        }
    }
    let left: Vec<_> = (0..jobs.len()).filter(|&job| waiting[job] > 0).collect();
    let waiter = |job: &usize| left.iter().copied().find(|other| earlier[*other].contains(job));
    let mut path = Vec::new();
    for job in std::iter::successors(left.first().copied(), waiter) {
        let again = path.iter().position(|&met| met == job);
        path.push(job);
        if let Some(start) = again {
            let cycle: Vec<_> = path[start..].iter().rev().map(|&job| &*jobs[job].name).collect();
            let error =
                Error::permanent(format!("`after` makes a cycle: {}", cycle.join(" after ")));
            mistakes.push((jobs[job].name.clone(), error.help("take one of them out")));
            break;
        }
    }
    mistakes
}

/// The job of that `name`, or else all that a `for_each` has made of it.
fn members(name: &String, all: &[String]) -> Vec<String> {
    let start = format!("{}.", name.trim_end_matches(".*"));
    let made = Vec::from_iter(all.iter().filter(|other| other.starts_with(&start)).cloned());
    if made.is_empty() || all.contains(name) { vec![name.clone()] } else { made }
}
