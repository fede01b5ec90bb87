-- A row for each column, with no key; and one for each column of each unique key, the best key first.
select t.table_name, concat('`', replace(t.table_name, '`', '``'), '`'), t.table_rows, p.unique_key,
       p.name, concat('`', replace(p.name, '`', '``'), '`')
from information_schema.tables t
join (
    select table_name, '' as unique_key, column_name as name, 0 as standing, ordinal_position as place
    from information_schema.columns where table_schema = database() and privileges like '%select%'
    union all
    select table_name, index_name, coalesce(column_name, ''), if(index_name = 'PRIMARY', 1, 2), seq_in_index
    from information_schema.statistics where table_schema = database() and non_unique = 0
) p on cast(p.table_name as binary) = cast(t.table_name as binary)
where t.table_schema = database() and t.table_type in ('BASE TABLE', 'SYSTEM VERSIONED')
order by p.standing, p.unique_key, p.place
