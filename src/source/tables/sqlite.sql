-- A row for each column, with no key; and one for each column of each unique key, the best key first.
with tables as (
    select name, '`' || replace(name, '`', '``') || '`' as sql from pragma_table_list
    where schema = 'main' and type = 'table' and name not like 'sqlite\_%' escape '\'
)
select t.name, t.sql, 0, '' as unique_key, c.name, '`' || replace(c.name, '`', '``') || '`', 0 as standing, c.cid as place
from tables t, pragma_table_xinfo(t.name) c
union all
select t.name, t.sql, 0, 'primary', c.name, '', 1, c.pk from tables t, pragma_table_xinfo(t.name) c where c.pk > 0
union all
select t.name, t.sql, 0, 'index ' || i.name, coalesce(c.name, ''), '', 2, c.seqno
from tables t, pragma_index_list(t.name) i, pragma_index_info(i.name) c where i."unique" and not i.partial
order by standing, unique_key, place
