-- The table $exact, or else $folded, and then all that inherit from it or are its partitions.
with recursive tree as (
    select oid, array[oid] as path from pg_class
    where oid = coalesce(to_regclass($exact), to_regclass($folded))
    union all
    select inhrelid, path || inhrelid from tree join pg_inherits on inhparent = tree.oid
), published as (
    -- Through JSON, since older servers lack some of the columns.
    select c.oid, to_jsonb(t) ->> 'rowfilter' as row_filter, to_jsonb(t) -> 'attnames' as listed
    from pg_publication_tables t
    join pg_namespace n on n.nspname = t.schemaname
    join pg_class c on c.relnamespace = n.oid and c.relname = t.tablename
    where t.pubname = $publication
)
select coalesce(json_agg(json_build_object(
    'oid', c.oid::int8,
    'name', c.oid::regclass::text,
    'kind', c.relkind,
    'is_logged', c.relpersistence = 'p',
    'is_published', p.oid is not null,
    'row_filter', p.row_filter,
    'listed', p.listed,
    'has_list', exists (select from pg_publication_rel r where prrelid = c.oid and to_jsonb(r) ->> 'prattrs' is not null),
    'file', c.relfilenode::int8,
    'membership', (
        select r.oid::int8 from pg_publication_rel r join pg_publication b on b.oid = prpubid
        where pubname = $publication and prrelid = c.oid),
    'labels', array(
        select enumlabel from pg_attribute join pg_enum on enumtypid = atttypid
        where attrelid = c.oid and c.oid = path[1] order by attnum, enumsortorder),
    'identity', array(
        select attname from pg_attribute
        where attrelid = c.oid and attnum > 0 and not attisdropped and (c.relreplident = 'f' or exists (
            select from pg_index
            where indrelid = c.oid and attnum = any(indkey) and indimmediate
              and case c.relreplident when 'd' then indisprimary when 'i' then indisreplident end))
        order by attnum),
    'columns', array(
        select json_build_array(attname, atttypid::int8, coalesce(to_jsonb(a) ->> 'attgenerated', '') <> '')
        from pg_attribute a
        where attrelid = c.oid and attnum > 0 and not attisdropped and c.oid = path[1]
        order by attnum)
) order by path), '[]')::text
from tree
join pg_class c using (oid)
left join published p on p.oid = c.oid or c.relispartition and p.oid = any(path)
