-- This database's slots whose names are $stem, anything, and a hash.
select coalesce(json_agg(json_build_object(
    'slot', slot_name,
    'retained_bytes', greatest(pg_wal_lsn_diff(pg_current_wal_lsn(), restart_lsn), 0)::int8,
    'lag_bytes', greatest(pg_wal_lsn_diff(pg_current_wal_lsn(), confirmed_flush_lsn), 0)::int8,
    'reader', (select application_name from pg_stat_activity where pid = active_pid),
    'confirmed', case when restart_lsn is not null and to_jsonb(s) ->> 'wal_status' is distinct from 'lost'
        then pg_wal_lsn_diff(confirmed_flush_lsn, '0/0')::int8 end
) order by slot_name), '[]')::text
from pg_replication_slots s
where database = current_database() and not pg_is_in_recovery() and slot_name ~ ('^' || $stem || '.*_[0-9a-f]{8}$')
