// The first page: what is wrong, the jobs, what is to come, the sources and the events.

import { REACHES, reaches, timeline } from './charts.js';
import { badge, card, code, h, soft, table } from './dom.js';
import { STATUS_TONES, bytes, count, health, outcome, peakTime, percent, plural, progress, span, standing, tone, when } from './words.js';

const LANES = 12;
const CAUSES = 5;
export const PAGE = 50;

const matching = ({ jobs, filter }) =>
  jobs.filter((job) => `${job.name} ${job.key ?? ''}`.toLowerCase().includes(filter.trim().toLowerCase()));

/** Those that the timeline has room for: first those whose peaks come next. */
export function forTimeline(state) {
  const peak = (job) => (job.next_peak ? Date.parse(job.next_peak.begins) : Number.MAX_VALUE);
  return matching(state).filter((job) => job.state !== 'orphaned').sort((a, b) => peak(a) - peak(b)).slice(0, LANES);
}

export function overview(state) {
  const jobs = matching(state);
  const filter = h('input', { type: 'search', id: 'filter', value: state.filter, placeholder: 'Filter', 'aria-label': 'Filter the jobs by name or key' });
  return [
    summary(state),
    card('Jobs', filter,
      jobs.length ? table(['Job', 'Health', 'Last run', 'Next run', ''], jobs.slice(0, state.shown).map((job) => row(job, state))) : h('p', { class: 'soft' }, state.jobs.length ? 'No job matches.' : 'No job is defined.'),
      jobs.length > state.shown && h('button', { class: 'more', 'data-action': 'more' }, `Show more of ${count(jobs.length)}`)),
    state.lanes && card('Coming up', reaches(state.reach),
      timeline(state.lanes, REACHES[state.reach]),
      jobs.length > LANES && h('p', { class: 'soft' }, `${LANES} of ${count(jobs.length)} jobs. The filter chooses others.`)),
    h('div', { class: 'pair', 'data-key': 'pair' }, servers(state), events(state.events)),
  ];
}

function summary({ jobs, sources, caches }) {
  const cold = jobs.filter((job) => !job.last_run && job.state !== 'orphaned').length;
  const ailing = jobs.filter((job) => !job.healthy).sort((a, b) => standing(a) - standing(b));
  const running = jobs.filter((job) => job.current_run).length;
  const peak = jobs.filter((job) => job.next_peak).sort((a, b) => Date.parse(a.next_peak.begins) - Date.parse(b.next_peak.begins))[0];
  const headline = ailing.length
    ? `${count(ailing.length)} of ${plural(jobs.length, 'job')} ${ailing.length === 1 ? 'needs' : 'need'} attention`
    : cold
      ? `${count(cold)} of ${plural(jobs.length, 'job')} ${cold === 1 ? 'has' : 'have'} yet to run`
      : `${plural(jobs.length, 'job')}, ${jobs.length === 1 ? '' : 'all '}healthy`;
  return h('div', { class: `summary ${ailing.length ? tone(ailing[0]) : cold ? 'busy' : 'good'}`, 'data-key': 'summary' },
    h('h1', null, headline),
    h('ul', { class: 'troubles' }, causes(sources, caches).slice(0, CAUSES).map((cause) => h('li', null, cause))),
    h('p', { class: 'soft' }, `${count(running)} running`, peak && [` · peak of ${peak.name} `, peakTime(peak.next_peak), peak.next_peak.ready && ', ready']));
}

/** What is wrong with the servers, and so with many jobs at once. */
export const causes = (sources, caches) => [
  ...caches.filter((cache) => cache.error).map((cache) => [cache.error, cache.pending_purges > 0 && [`. ${plural(cache.pending_purges, 'purge')} pending, the first from `, when(cache.pending_since)]]),
  ...sources.filter((source) => source.breaker_open).map((source) => `The source ${source.name} is being left alone, after: ${source.error}`),
  ...sources.filter((source) => source.paused).map((source) => `The source ${source.name} is paused.`),
];

function row(job, state) {
  const last = job.last_run;
  const error = last?.error ?? job.changes?.error ?? (last?.pages?.failed ? last.pages.problems.at(-1) : null);
  const filter = last?.members !== undefined && `${percent(last.members / last.capacity)} full, ${percent(last.false_positive_rate)} false positives`;
  return [
    job.name,
    [h('a', { href: `#/jobs/${encodeURIComponent(job.name)}`, class: 'name' }, job.name), h('div', { class: 'soft' }, job.key ? code(job.key) : job.type)],
    [health(job), error && h('div', { class: 'why' }, error)],
    last ? [h('span', { class: STATUS_TONES[last.status] }, last.status), ' ', when(last.started_at), soft(`, took ${span(last.duration_ms)}`), h('div', { class: 'soft' }, filter || outcome(last))] : soft('none yet'),
    job.current_run ? progress(job) : job.next_run ? when(job.next_run) : soft('none'),
    controls(job, state),
  ];
}

export function controls(job, { mayAct, sources }) {
  const button = (action, label) => h('button', { 'data-action': action, 'data-name': job.name, 'aria-label': `${label} ${job.name}` }, label);
  if (!mayAct) return null;
  if (job.state === 'orphaned') return h('div', { class: 'actions' }, button('purge', 'Purge…'));
  if (sources.some((source) => source.name === job.source && source.paused)) {
    return h('div', { class: 'actions' }, h('button', { 'data-action': 'resume-source', 'data-name': job.source }, 'Resume source'));
  }
  return h('div', { class: 'actions' },
    job.current_run ? button('cancel', 'Cancel') : button('run', 'Run'),
    job.concerns.includes('paused') ? button('resume', 'Resume') : button('pause', 'Pause'));
}

function servers({ sources, caches, jobs, mayAct }) {
  const source = ({ name, paused, paused_until, breaker_open, error, queries, slot }) => {
    const lags = jobs.filter((job) => job.source === name && job.changes).map((job) => job.changes.lag_seconds);
    const [action, label] = paused ? ['resume-source', 'Resume'] : ['pause-source', 'Pause'];
    const about = [
      `${count(queries)} ${queries === 1 ? 'query' : 'queries'} under way`,
      lags.length > 0 && `changes ${span(1000 * Math.max(...lags))} behind`,
      slot && `${bytes(slot.lag_bytes)} of WAL to read, ${bytes(slot.retained_bytes)} held back`,
    ];
    return h('li', { 'data-key': name },
      h('div', null,
        h('span', { class: 'name' }, name), ' ',
        breaker_open ? badge('bad', 'breaker open') : badge('good', 'breaker closed'),
        paused && badge('warn', ['paused', paused_until && [', ends ', when(paused_until)]]),
        h('div', { class: 'soft' }, about.filter(Boolean).join(' · ')),
        error && h('div', { class: 'why' }, error)),
      mayAct && h('button', { 'data-action': action, 'data-name': name, 'aria-label': `${label} source ${name}` }, label));
  };
  const cache = ({ name, error, pending_purges: pending }) =>
    h('li', { 'data-key': `cache ${name}` },
      h('div', null,
        h('span', { class: 'name' }, name), ' ',
        error ? badge('bad', 'failing') : badge('good', 'cache answers'),
        pending > 0 && badge('warn', `${plural(pending, 'purge')} pending`),
        error && h('div', { class: 'why' }, error)));
  // Of a proxy, nothing is known until a purge waits for it.
  const known = caches.filter(({ name, error }) => error || !name.startsWith('proxy:'));
  return card('Sources and caches', null, h('ul', { class: 'sources' }, sources.map(source), known.map(cache)));
}

export function events(all) {
  const scope = ({ keys, prefix }) =>
    keys ? [keys.slice(0, 3).map((key) => [code(key), ' ']), keys.length > 3 && soft(`and ${count(keys.length - 3)} more`)] : prefix ? ['all under ', code(prefix)] : 'all keys';
  const event = (it) =>
    h('li', { 'data-key': it.version },
      soft(new Date(it.version / 1000).toLocaleTimeString([], { hour12: false })),
      badge(it.reason === 'purge' ? 'warn' : 'plain', it.reason),
      h('span', null, scope(it)));
  return card('Live events', null,
    all.length ? h('ul', { class: 'events', tabindex: 0, 'aria-label': 'Events, newest first' }, all.map(event)) : h('p', { class: 'soft' }, 'Each change to the cache will show here.'));
}
