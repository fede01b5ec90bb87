"""A careful script for Redis Cluster: PostgreSQL renders the values, and each primary has a pipeline.

Usage: cluster.py POSTGRES_URL QUERY_OF_KEYS_AND_VALUES PORT_OF_A_NODE
"""

import sys

import psycopg
import redis
from redis.crc import key_slot

pipelines, by_slot = {}, [None] * 16384
for first, last, (host, port, *_), *_ in redis.Redis(port=int(sys.argv[3]), host="127.0.0.1").execute_command("CLUSTER", "SLOTS"):
    if port not in pipelines:
        pipelines[port] = redis.Redis(host=host.decode(), port=port).pipeline(transaction=False)
    by_slot[first : last + 1] = [pipelines[port]] * (last + 1 - first)

QUERY = f"copy ({sys.argv[2]}) to stdout (format binary)"
with psycopg.connect(sys.argv[1]) as database, database.cursor().copy(QUERY) as copy:
    copy.set_types(["bytea", "bytea"])
    for key, value in copy.rows():
        pipeline = by_slot[key_slot(key)]
        pipeline.execute_command("SET", key, value)
        if len(pipeline) == 1000:
            pipeline.execute()
for pipeline in pipelines.values():
    pipeline.execute()
