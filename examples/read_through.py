"""Reads a product: ask the filter, GET the key, and fall back to preheat's read-through.

    pip install redis
    python read_through.py REDIS_URL PREHEAT_URL ID...

It needs PREHEAT_TOKEN, and check.lua from `preheat bloom script check`.
"""

import os
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

import redis

redis_url, preheat_url, *ids = sys.argv[1:]
cache = redis.Redis.from_url(redis_url)
check = cache.register_script(Path("check.lua").read_text())


def product(id):
    """The product's JSON, or None if there is no such product."""
    if check(keys=["products:filter"], args=[id]) == [0]:
        return None
    key = f"product:{id}"
    if (value := cache.get(key)) is not None:
        return value.decode()
    headers = {"Authorization": f"Bearer {os.environ['PREHEAT_TOKEN']}"}
    try:
        with urlopen(Request(f"{preheat_url}/v1/keys/{quote(key, safe='')}", headers=headers), timeout=6) as answer:
            return answer.read().decode()
    except HTTPError as error:
        if error.code == 404:
            return None
        raise  # At a 503, fail the request. Asking the database instead is the stampede.


for id in ids:
    print(product(id) or "none")
