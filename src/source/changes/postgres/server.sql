-- What following needs of the server, for the publication $publication and the slot $slot.
select json_build_object(
    'user', quote_ident(current_user),
    'is_standby', pg_is_in_recovery(),
    'wal_level', current_setting('wal_level'),
    'wal_senders', current_setting('max_wal_senders')::int,
    'slots', current_setting('max_replication_slots')::int,
    'other_slots', (select count(*) from pg_replication_slots where slot_name <> $slot),
    'keep_size', current_setting('max_slot_wal_keep_size', true),
    'standbys', current_setting('synchronous_standby_names'),
    'publication_name', quote_ident($publication),
    'publication', (
        select json_build_object(
            'oid', oid::int8,
            'has_every_action', pubinsert and pubupdate and pubdelete and pubtruncate)
        from pg_publication where pubname = $publication))::text
