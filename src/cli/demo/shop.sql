-- The sample shop that the files in jobs/ are written for.
pragma journal_mode = wal;
pragma synchronous = off;

create table products (
    id          integer primary key,
    category_id integer not null,
    name        text    not null,
    price       decimal(10, 2) not null,
    stock       integer not null,
    details     json
);
create table sales (product_id integer not null, quantity integer not null);
create table deals (product_id integer primary key, price decimal(10, 2) not null);
create table users (id integer primary key);
create table settings (name text primary key, value text not null, description text);

with recursive n (id) as (select 1 union all select id + 1 from n where id < 5000)
insert into products
select id,
       id % 25 + 1,
       json_array('Oak', 'Steel', 'Linen', 'Copper', 'Glass', 'Wool', 'Clay') ->> (id % 7) || ' ' ||
       (json_array('lamp', 'stool', 'kettle', 'shelf', 'bowl', 'clock') ->> (id % 6)) || ' ' || id,
       (id * 37 % 19000 + 499) / 100.0,
       id * 13 % 40,
       json_object('weight_g', id * 7 % 4000 + 50)
from n;

insert into sales select id % 40 + 1, id * 7 % 5 + 1 from products where id <= 300;

insert into deals select id, round(price * 0.6, 2) from products where id <= 500;

insert into users select 5 * products.id + n.value from products, json_each('[0, 1, 2, 3]') n;

insert into settings values
    ('currency', 'EUR', 'Shown beside every price'),
    ('shipping', '4.90', 'Charged below the free-shipping limit'),
    ('banner', 'Free shipping from 50 euros', null);
