-- A row for each column, with no key; and one for each column of each unique key, the best key first.
with tables as (
    select c.oid, case when c.relhassubclass and c.relkind = 'r' then 'only ' else '' end || c.oid::regclass::text as sql,
           case when pg_table_is_visible(c.oid) then c.relname::text else n.nspname || '.' || c.relname end as name,
           greatest(c.reltuples, (select sum(greatest(p.reltuples, 0)) from pg_partition_tree(c.oid) t
                                  join pg_class p on p.oid = t.relid where t.isleaf))::bigint as estimate
    from pg_class c join pg_namespace n on n.oid = c.relnamespace
    where c.relkind in ('r', 'p', 'm') and not c.relispartition and c.relispopulated
      and n.nspname !~ '^(pg_|information_schema$)' and has_schema_privilege(n.oid, 'usage')
      and not exists (select from pg_depend d where d.classid = 'pg_class'::regclass and d.objid = c.oid and d.deptype = 'e')
)
select t.name, t.sql, t.estimate, '' as key, a.attname::text, quote_ident(a.attname), 0 as rank, a.attnum::bigint as place
from tables t join pg_attribute a on a.attrelid = t.oid
where a.attnum > 0 and not a.attisdropped and has_column_privilege(t.oid, a.attnum, 'select')
union all
select t.name, t.sql, t.estimate, i.indexrelid::text, a.attname::text, '', case when i.indisprimary then 1 else 1 + i.indnkeyatts end, k.place
from tables t
join pg_index i on i.indrelid = t.oid and i.indisunique and i.indisvalid and i.indpred is null and i.indexprs is null
cross join unnest(i.indkey::int2[]) with ordinality k (attnum, place)
join pg_attribute a on a.attrelid = t.oid and a.attnum = k.attnum
where k.place <= i.indnkeyatts and has_any_column_privilege(t.oid, 'select')
order by rank, key, place
