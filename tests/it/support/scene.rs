//! A daemon whose jobs have all run once, with its database and its cache.

use serde_json::Value;

use super::api::Api;
use super::database::Database;
use super::project::{Project, Running};
use super::redis::Redis;
use super::wait_for;

pub struct Scene {
    pub daemon: Running,
    pub api: Api,
    pub project: Project,
    pub redis: Redis,
    pub database: Database,
}

impl Scene {
    pub fn new(database: Database, jobs: &str) -> Self {
        let redis = Redis::start();
        let project = Project::new(&database, &redis, jobs);
        Self::of(database, redis, project)
    }

    pub fn of(database: Database, redis: Redis, project: Project) -> Self {
        let daemon = project.daemon();
        let scene = Self { daemon, api: Api::of(&project), project, redis, database };
        scene.wait_until_calm();
        scene
    }

    /// Until every job has run, is idle and healthy, and lacks no change that the daemon knows of.
    #[track_caller]
    pub fn wait_until_calm(&self) {
        let is_calm = |job: &Value| {
            job["state"] == "idle"
                && job["healthy"] == true
                && job["last_run"].is_object()
                && job["changes"]["lag_seconds"].as_f64().is_none_or(|lag| lag == 0.0)
        };
        wait_for("the jobs to be calm", || {
            self.api.get("/v1/jobs").as_array().unwrap().iter().all(is_calm)
        });
    }

    /// Stops the daemon, does something `meanwhile`, and starts another.
    pub fn restart(self, meanwhile: impl FnOnce(&Database)) -> Self {
        self.daemon.stop();
        meanwhile(&self.database);
        Self::of(self.database, self.redis, self.project)
    }

    /// Runs `sql`, and waits until `key` holds `value`.
    #[track_caller]
    pub fn change(&self, sql: &str, key: &str, value: Option<&str>) {
        self.database.sql(sql);
        self.expect(key, value);
    }

    #[track_caller]
    pub fn expect(&self, key: &str, value: Option<&str>) {
        wait_for(&format!("{key} to be {value:?}"), || self.redis.get(key).as_deref() == value);
    }

    /// Why each run of `job` began, oldest first.
    pub fn triggers(&self, job: &str) -> Vec<String> {
        let runs = self.api.get(&format!("/v1/jobs/{job}/runs"));
        runs.as_array()
            .unwrap()
            .iter()
            .rev()
            .map(|run| run["trigger"].as_str().unwrap().into())
            .collect()
    }
}
