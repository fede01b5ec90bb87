// Numbers, times, states and reports as people read them.

import { now } from './api.js';
import { badge, h, soft } from './dom.js';

export const count = (number) => Math.round(number).toLocaleString('en');
export const plural = (number, noun) => `${count(number)} ${noun}${Math.round(number) === 1 ? '' : 's'}`;
export const percent = (share) => `${Number((share * 100).toPrecision(2))}%`;

export function span(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  const [size, unit] = [[86_400_000, 'd'], [3_600_000, 'h'], [60_000, 'min'], [1000, 's']].find(([size]) => ms >= (size > 1000 ? 1.5 * size : size));
  return `${ms / size < 10 ? Number((ms / size).toFixed(1)) : Math.round(ms / size)} ${unit}`;
}

export function bytes(number) {
  const power = Math.min(4, Math.floor(Math.log10(number || 1) / 3));
  return `${Number((number / 1000 ** power).toPrecision(3))} ${['B', 'kB', 'MB', 'GB', 'TB'][power]}`;
}

export function when(time) {
  const ms = Math.round((Date.parse(time) - now()) / 1000) * 1000;
  const text = ms === 0 ? 'now' : ms > 0 ? `in ${span(ms)}` : `${span(-ms)} ago`;
  return h('time', { datetime: time, title: new Date(time).toLocaleString() }, text);
}

export const peakTime = (peak) => (Date.parse(peak.begins) > now() ? when(peak.begins) : ['under way, ends ', when(peak.ends)]);

export const spaced = (word) => word.replaceAll('_', ' ');

/** Each concern, with what it means. The gravest come first. */
export const CONCERNS = {
  cache_down: 'Its cache does not answer.',
  source_down: 'Its source keeps failing, and is being left alone.',
  failing: 'Its last run failed.',
  cache_lost: 'The cache has lost keys of it, and they are not back yet.',
  peak_at_risk: 'It may not be ready for its next peak.',
  pending_purges: 'Purges are waiting for its cache or its proxy.',
  not_following: 'Changed rows cannot be read.',
  stale: 'A refresh is overdue, or its keys have expired.',
  behind: 'Changed rows take over a minute to reach the cache.',
  held: 'A mass removal is waiting.',
  pages_failed: 'Some pages or sitemaps could not be had.',
  cancelled: 'Its last run was cancelled.',
  paused: 'It or its source is paused.',
  orphaned: 'It is no longer in the configuration, and its keys are still there.',
};
const ORDER = Object.keys(CONCERNS);
const toneOf = (concern) => (ORDER.indexOf(concern) < ORDER.indexOf('behind') ? 'bad' : 'warn');

/** Lower is worse. */
export const standing = (job) => Math.min(ORDER.length, ...job.concerns.map((concern) => ORDER.indexOf(concern)));
export const tone = (job) => (job.healthy ? 'good' : toneOf(ORDER[standing(job)]));

export const health = ({ concerns }) =>
  concerns.length ? concerns.map((concern) => badge(toneOf(concern), spaced(concern))) : badge('good', 'healthy');

export const STATUS_TONES = { ok: 'good', running: 'busy', held: 'warn', cancelled: 'warn', failed: 'bad', interrupted: 'bad' };
export const changed = (run) => run.created + run.updated + run.removed;

export function outcome(run) {
  if (run.error && run.rows === 0) return 'no rows were read';
  if (run.members !== undefined) return plural(run.members, 'member');
  if (run.pages) return `${plural(run.pages.requests, 'request')}, ${plural(run.pages.hits, 'hit')}, ${count(run.pages.failed)} failed`;
  return `${count(changed(run))} of ${plural(changed(run) + run.unchanged, 'key')} changed`;
}

/** It goes by the size of the last run, where that is known. */
export function progress({ current_run: run, last_run: last }) {
  const done = (run) => (last?.members !== undefined ? run.rows : run.created + run.updated + run.unchanged + run.skipped);
  const whole = last?.status === 'ok' && done(run) > 0 && done(run) <= done(last) ? done(last) : null;
  return h('span', { class: 'progress' },
    h('progress', { max: whole, value: whole && done(run), 'aria-label': 'Progress of the run' }),
    soft(`${plural(run.rows, 'row')} in ${span(Math.max(0, now() - Date.parse(run.started_at)))}`));
}
