// One job's page.

import { now } from './api.js';
import { REACHES, bars, reaches, timeline } from './charts.js';
import { card, code, facts, h, soft, table } from './dom.js';
import { causes, controls, events } from './overview.js';
import { CONCERNS, STATUS_TONES, bytes, changed, count, health, outcome, peakTime, percent, plural, progress, spaced, span, tone, when } from './words.js';

const BINS = 60;
const LISTED_RUNS = 10;

export function jobPage(state) {
  const { job, runs } = state;
  const button = (action, label) => state.mayAct && h('button', { 'data-action': action, 'data-name': job.name }, label);
  const ended = runs.filter((run) => run.status !== 'running');
  return [
    h('div', { class: `summary ${tone(job)}`, 'data-key': 'summary' },
      h('div', { class: 'head' },
        h('div', null, h('a', { href: '#/', class: 'soft' }, '← All jobs'), h('h1', null, job.name, ' ', health(job))),
        h('div', { class: 'actions' }, controls(job, state), job.state !== 'orphaned' && button('purge', 'Purge…'))),
      troubles(job, state),
      job.concerns.includes('held') && button('force', 'Remove them now…'),
      about(job)),
    filter(ended.find((run) => run.members !== undefined)),
    expiries(job, state.expiries),
    state.lanes && card('Coming up', reaches(state.reach), timeline(state.lanes, REACHES[state.reach])),
    ended.length > 0 && card('Runs', null, plots(ended), history(ended)),
    events(state.events.filter((event) => event.job === job.name)),
  ];
}

function troubles({ name, source, concerns, last_run: last, changes }, { sources, caches }) {
  const isAtFault = ['cache_down', 'pending_purges'].some((concern) => concerns.includes(concern));
  const servers = causes(sources.filter((it) => it.name === source), caches.filter((it) => isAtFault && (!it.name.startsWith('proxy:') || it.name === `proxy:${name}`)));
  const lines = [...concerns.map((concern) => CONCERNS[concern]), ...servers, last?.error, last?.help, changes?.error, changes?.help, ...(last?.pages?.problems ?? [])];
  return h('ul', { class: 'troubles' }, lines.filter(Boolean).map((line) => h('li', null, line)));
}

function about(job) {
  const peak = job.next_peak;
  return facts([
    ['Type', job.type],
    ['Key', job.key && code(job.key)],
    ['Source', job.source],
    ['Last success', job.last_success ? when(job.last_success) : 'none yet'],
    job.current_run ? ['Running', progress(job)] : ['Next run', job.next_run ? when(job.next_run) : 'none'],
    ['Pause ends', job.paused_until && when(job.paused_until)],
    ['Next peak', peak && [peakTime(peak), soft(peak.risk ? ` at risk: ${spaced(peak.risk)}` : peak.ready ? ' ready' : [' warms ', when(peak.warms)])]],
    ['Changes', job.changes && `${span(1000 * job.changes.lag_seconds)} behind`],
    ...(job.caches ?? []).map((cache) => [`In ${cache.name}`, health(cache)]),
  ]);
}

function filter(run) {
  return run && card('Filter', null, facts([
    ['Fill', [h('meter', { max: run.capacity, value: run.members, high: 0.95 * run.capacity, optimum: 0, 'aria-label': 'Fill' }), ` ${percent(run.members / run.capacity)}`]],
    ['Members', `${count(run.members)} of ${count(run.capacity)}`],
    ['False positives, as measured', percent(run.false_positive_rate)],
    ['Size', bytes(run.bytes)],
  ]));
}

function expiries(job, sample) {
  if (!sample || !job.key || job.type === 'bloom') return null;
  const title = 'When its keys expire';
  if (sample.error) return card(title, null, h('p', { class: 'why' }, sample.error));
  const { keys, sampled, missing, never } = sample;
  const [scale, age] = [keys / sampled, now() - sample.at];
  const left = sample.ttls_ms.map((ttl) => Math.max(0, ttl - age));
  const notes = [
    job.caches && `This is in the cache ${sample.cache}.`,
    sampled < keys ? `${count(sampled)} of ${plural(keys, 'key')} were looked at.` : `It has ${plural(keys, 'key')}.`,
    never > 0 && `${percent(never / sampled)} never expire.`,
    missing > 0 && `${percent(missing / sampled)} are not in the cache.`,
  ];
  const remark = h('p', { class: 'soft' }, notes.filter(Boolean).join(' '));
  if (!left.length) return card(title, null, remark);

  const width = (left.at(-1) * 1.05 + 1000) / BINS;
  const bins = Array(BINS).fill(0);
  left.forEach((ttl) => (bins[Math.floor(ttl / width)] += scale));
  const untilRun = job.current_run ? 0 : job.next_run ? Date.parse(job.next_run) - now() : Infinity;
  const isRenewed = untilRun < left[0] && !(job.caches?.find((cache) => cache.name === sample.cache) ?? job).concerns.some((concern) => ['failing', 'source_down', 'cache_down'].includes(concern));
  const fullest = Math.max(...bins);
  const worst = `${plural(fullest, 'key')} within ${span(width)}, ${span(bins.indexOf(fullest) * width)} from now`;
  const isAvalanche = keys >= 100 && fullest > left.length * scale / 2;
  const isMeant = !job.next_run && job.healthy && job.next_peak?.ready;
  const verdict = isMeant
    ? h('p', null, `They outlive its peak. After it, the most to expire together are ${worst}.`)
    : isRenewed ? h('p', { class: isAvalanche ? 'warn' : null }, `The next run renews them first. Without it, the most to expire together would be ${worst}.`, isAvalanche && ' More jitter would spread them.')
    : h('p', { class: isAvalanche ? 'bad' : 'warn' }, `No run is sure to renew them in time. The most to expire together are ${worst}.`);
  return card(title, null,
    bars({
      title: `Keys that expire in each ${span(width)}`,
      columns: bins.map((value, index) => ({ value, tone: isRenewed || isMeant ? 'plain' : 'warn', label: `${plural(value, 'key')} in ${span(index * width)}` })),
      format: count,
      labels: ['now', `+${span((width * BINS) / 2)}`, `+${span(width * BINS)}`],
      marks: untilRun < width * BINS ? [{ share: untilRun / (width * BINS), label: 'next run' }] : [],
    }),
    verdict, remark);
}

function plots(runs) {
  const plot = (title, measure, format) => {
    const column = (run) => ({ value: measure(run), tone: run.status === 'ok' ? 'plain' : STATUS_TONES[run.status], label: `${format(measure(run))}, ${run.status}, ${new Date(run.started_at).toLocaleString()}` });
    return bars({ title, columns: runs.map(column).reverse(), format, slots: Math.max(30, runs.length), labels: [`last ${plural(runs.length, 'run')}`, 'latest'] });
  };
  return h('div', { class: 'pair' }, plot('Run time', (run) => run.duration_ms, span), plot('Changed keys', changed, count));
}

function history(runs) {
  return table(['Began', 'Status', 'Trigger', 'Took', 'Result'], runs.slice(0, LISTED_RUNS).map((run) => [
    `${run.started_at} ${run.cache}`,
    when(run.started_at),
    [h('span', { class: STATUS_TONES[run.status] }, run.status), run.cache && soft(` in ${run.cache}`)],
    spaced(run.trigger),
    span(run.duration_ms),
    run.error ? h('div', { class: 'why' }, run.error) : outcome(run),
  ]));
}
