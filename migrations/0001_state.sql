-- The state database. This one script serves SQLite and PostgreSQL.
-- Times are milliseconds since 1970 on the database's own clock.

create table preheat_jobs (
    name         text   primary key,
    -- Rises with each lease. It numbers the job's runs, and a write that names an older one fails.
    epoch        bigint not null,
    -- 0 once released. A time in the past means that the holder died.
    lease_until  bigint not null,
    -- Until then someone is waiting for the lease, and scheduled runs leave it to them.
    wanted_until bigint not null default 0,
    -- When the lease was last taken or released.
    changed_at   bigint not null,
    -- JSON: what the last run left for the next.
    history      text   not null default '{}'
);

create table preheat_runs (
    job    text   not null,
    epoch  bigint not null,
    -- JSON: the run's report.
    report text   not null,
    primary key (job, epoch)
);

-- Which keys each job may have in its cache: a log of keys added and keys dropped.
create table preheat_ledger (
    job     text   not null,
    -- The lease's epoch times 2^32, plus a count within the run.
    id      bigint not null,
    -- 0 for keys added, 1 for keys dropped.
    dropped bigint not null,
    -- One LZ4 block behind its size, of keys that each follow their length. Both are u32, low byte first.
    keys    bytea  not null,
    primary key (job, id)
);

-- One row: the last version that was given out.
create table preheat_clock (
    version bigint not null
);
insert into preheat_clock (version) values (0);
