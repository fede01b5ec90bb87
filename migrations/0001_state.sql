-- The state database. This one script serves SQLite and PostgreSQL.
-- Times are milliseconds since 1970 on the database's own clock.

create table preheat_jobs (
    name         text   primary key,
    -- Rises with each lease. A write that names an older one fails.
    epoch        bigint not null default 0,
    -- 0 once released. A time in the past means that the holder died.
    lease_until  bigint not null default 0,
    -- Until then someone is waiting for the lease, and the daemon leaves it to them.
    wanted_until bigint not null default 0,
    paused_until bigint not null default 0,
    -- The run under the lease with this epoch is to stop.
    cancelled    bigint not null default 0,
    -- When the lease was last taken or released, or the job paused or resumed.
    changed_at   bigint not null,
    -- 1 if keys may have changed without an event, so that one for the whole job is owed.
    owes_event   bigint not null default 0,
    -- The version of the last event about the job's keys, or 0.
    version      bigint not null default 0,
    -- The purges up to these versions need no more reading, by keys and by a full run.
    reread       bigint not null,
    reloaded     bigint not null,
    -- Rows have changed at this version in a way that takes a full run, until `reloaded` reaches it.
    outdated     bigint not null default 0,
    -- The address of its cache, and the stamp that its last session left there; 0 once that is lost.
    cache        text   not null default '',
    stamp        bigint not null default 0,
    -- What the leases up to this epoch wrote may be gone: wiped (loss 0) or evicted (1).
    lost_epoch   bigint not null default 0,
    loss         bigint not null default 0,
    -- JSON: what the last run left for the next.
    history      text   not null default '{}'
);
create index preheat_changed_jobs on preheat_jobs (changed_at);
create index preheat_leased_jobs on preheat_jobs (lease_until) where lease_until > 0;
create index preheat_stamps on preheat_jobs (cache, stamp);

-- Some keys of each job's last complete run, each behind its length as a u32, low byte first.
create table preheat_samples (
    job    text  primary key,
    sample bytea not null
);

create table preheat_sources (
    name         text   primary key,
    paused_until bigint not null
);

create table preheat_runs (
    job    text   not null,
    -- That of the run's lease.
    epoch  bigint not null,
    -- JSON: the run's report.
    report text   not null,
    primary key (job, epoch)
);

-- Which keys each job may have in its cache, and under which tags: logs of what was added and dropped.
create table preheat_ledger (
    job     text   not null,
    -- 0 for keys. 1 for tags, where a record is a tag behind its length, and then a key.
    book    bigint not null,
    -- The lease's epoch, and a count within it.
    epoch   bigint not null,
    number  bigint not null,
    -- 0 for records added, 1 for records dropped.
    dropped bigint not null,
    -- One LZ4 block behind its size, of records that each follow their length. Both are u32, low byte first.
    records bytea  not null,
    primary key (job, book, epoch, number)
);

-- One row. Taking a version locks it, so versions are committed in order.
create table preheat_clock (
    version        bigint not null,
    -- The highest version of a purge that has been forgotten.
    purges_trimmed bigint not null,
    -- Random, from the first opening on. It tells the caches which installation they belong to.
    id             text   not null default ''
);
insert into preheat_clock (version, purges_trimmed) values (0, 0);

-- Intent: a purge is here before any cache hears of it.
create table preheat_purges (
    version bigint primary key,
    -- JSON.
    purge   text   not null,
    -- The caches that it is yet to be applied to, with commas between them.
    pending text   not null,
    -- With a job's name it is no purge, but an errand: keys that readers miss, or whose rows changed.
    load_by text   not null default ''
);
create index preheat_loads on preheat_purges (load_by, version) where load_by <> '';
create index preheat_pending_purges on preheat_purges (version) where pending <> '';

-- The outbox: an event is appended after the write that it announces.
create table preheat_events (
    version  bigint primary key,
    previous bigint not null,
    -- JSON, as it is delivered.
    event    text   not null
);

-- How far the events have been delivered to each cache and webhook.
create table preheat_receivers (
    name    text   primary key,
    version bigint not null
);

-- Who ran, paused, resumed or cancelled what.
create table preheat_controls (
    version bigint primary key,
    -- JSON.
    control text   not null
);

-- How far each source's log and each job's cursor has been read. Their keys up to there are in
-- preheat_purges, or have been read.
create table preheat_positions (
    name     text primary key,
    -- JSON.
    position text not null
);

-- The daemons that are alive.
create table preheat_daemons (
    id          bigint primary key,
    alive_until bigint not null,
    -- 1 for the one that relays events and follows changes.
    leads       bigint not null
);
