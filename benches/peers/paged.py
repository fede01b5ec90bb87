"""A careful script for a paged API: one connection, and a pipeline for each page.

Usage: paged.py PORT_OF_THE_API PORT_OF_REDIS
"""

import http.client
import json
import sys

import redis

api = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
pipeline = redis.Redis(host="127.0.0.1", port=int(sys.argv[2])).pipeline(transaction=False)
encode = json.JSONEncoder(separators=(",", ":")).encode

path = "/api/1.json"
while path:
    api.request("GET", path)
    page = json.loads(api.getresponse().read())
    pipeline.mset({f"product:{row['id']}": encode(row) for row in page["data"]})
    pipeline.execute()
    path = page["next"]
