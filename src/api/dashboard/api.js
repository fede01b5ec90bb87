// The daemon's API. The token stays in this tab, and travels only in a header.

const STORED = 'preheat-token';

export const token = {
  get: () => sessionStorage.getItem(STORED),
  set: (value) => (value ? sessionStorage.setItem(STORED, value) : sessionStorage.removeItem(STORED)),
};

/** How far the daemon's clock is ahead. Its answers tell that only to the second. */
let skew = 0;
export const now = () => Date.now() + skew;

async function send(path, options) {
  const response = await fetch(`v1/${path}`, { cache: 'no-store', ...options, headers: { authorization: `Bearer ${token.get()}` } });
  const ahead = Date.parse(response.headers.get('date')) + 500 - Date.now();
  skew = Math.abs(ahead) > 3000 ? ahead : 0;
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ detail: `the answer was ${response.status}` }));
  throw Object.assign(new Error([problem.detail, problem.help].filter(Boolean).join('; ')), { status: response.status });
}

/** An explanation may wait 10 seconds for its source, and a sample of keys as long for its cache. */
const patienceFor = (path) => (/^explain|expiries$/.test(path) ? 30_000 : 6000);

export const get = async (path) => (await send(path, { signal: AbortSignal.timeout(patienceFor(path)) })).json();
export const post = async (path, body) => (await send(path, { method: 'POST', body: body && JSON.stringify(body) })).json();

/** The path of a job or a source. */
export const pathOf = (kind, name) => `${kind}/${encodeURIComponent(name)}`;

/** Calls `hear` with each event until `signal` ends that. `EventSource` cannot send a token. */
export async function follow(signal, hear) {
  let after = '';
  while (!signal.aborted) {
    try {
      const reader = (await send(`events${after}`, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = '', chunk; !(chunk = await reader.read()).done; ) {
        const lines = (rest + chunk.value).split('\n');
        rest = lines.pop();
        for (const line of lines) {
          const version = /^(?:id:|: after) ?(\d+)/.exec(line);
          if (version) after = `?after=${version[1]}`;
          if (line.startsWith('data:')) hear(JSON.parse(line.slice(5)));
        }
      }
    } catch {
      // The polling shows an outage.
    }
    await new Promise((resume) => setTimeout(resume, 2000));
  }
}
