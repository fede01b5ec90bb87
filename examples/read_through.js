// Reads a product: ask the filter, GET the key, and fall back to preheat's read-through.
//
//     npm install redis
//     node read_through.js REDIS_URL PREHEAT_URL ID...
//
// It needs PREHEAT_TOKEN, and check.lua from `preheat bloom script check`.

const { readFileSync } = require("node:fs");
const { createClient } = require("redis");

const [redisUrl, preheatUrl, ...ids] = process.argv.slice(2);
const cache = createClient({ url: redisUrl });
const check = readFileSync("check.lua", "utf8");

// The product's JSON, or null if there is no such product.
async function product(id) {
  const [present] = await cache.eval(check, { keys: ["products:filter"], arguments: [String(id)] });
  if (!present) return null;
  const key = `product:${id}`;
  const value = await cache.get(key);
  if (value !== null) return value;
  const answer = await fetch(`${preheatUrl}/v1/keys/${encodeURIComponent(key)}`, {
    headers: { Authorization: `Bearer ${process.env.PREHEAT_TOKEN}` },
    signal: AbortSignal.timeout(6000),
  });
  if (answer.status === 404) return null;
  // At a 503, fail the request. Asking the database instead is the stampede.
  if (!answer.ok) throw new Error(`preheat answered ${answer.status}`);
  return answer.text();
}

cache.connect().then(async () => {
  for (const id of ids) console.log((await product(id)) ?? "none");
  await cache.quit();
});
