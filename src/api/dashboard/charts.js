// Plots, in SVG whose horizontal places are percentages, so that they fit any width.

import { now } from './api.js';
import { h, soft } from './dom.js';
import { span, spaced } from './words.js';

const HEIGHT = 96;
const at = (share) => `${(100 * Math.min(1, Math.max(0, share))).toFixed(3)}%`;
const tip = (text) => h('title', null, text);
const axis = (labels) => h('div', { class: 'axis' }, labels.map((label) => h('span', null, label)));

/** `columns` are `{ value, tone, label }`, and `marks` are `{ share, label }`. `format` words a value. */
export function bars({ title, columns, format, labels, marks = [], slots = columns.length }) {
  const most = Math.max(0, ...columns.map(({ value }) => value));
  const bar = ({ value, tone, label }, index) => {
    const height = value > 0 ? Math.max(2, (value / most) * (HEIGHT - 2)) : tone === 'bad' ? 2 : 0;
    const x = at((slots - columns.length + index + 0.1) / slots);
    return h('rect', { x, width: at(0.8 / slots), y: HEIGHT - height, height, rx: 1, class: tone ?? 'plain' }, tip(label));
  };
  const mark = ({ share, label }) => [
    h('line', { x1: at(share), x2: at(share), y1: 0, y2: HEIGHT, class: 'mark' }),
    h('text', { x: at(share), y: 11, dx: share > 0.5 ? -5 : 5, 'text-anchor': share > 0.5 ? 'end' : 'start' }, label),
  ];
  const caption = `up to ${format(most)}`;
  return h('figure', null,
    h('figcaption', null, title, soft(caption)),
    h('svg', { height: HEIGHT, class: 'plot', role: 'img', 'aria-label': `${title}, ${caption}` }, columns.map(bar), marks.map(mark)),
    axis(labels));
}

/** A lane for each of `lanes`, which are `{ name, runs, peaks, has_more }`, over the next `reach` milliseconds. */
export function timeline(lanes, reach) {
  const share = (time) => Math.max(0, (Date.parse(time) - now()) / reach);
  const clock = (time) => new Date(time).toLocaleString();
  const lane = ({ name, runs, peaks, has_more }) => {
    const band = (from, to, tone, label) => h('rect', { x: at(from), width: at(Math.max(0.004, Math.min(1, to) - from)), y: tone === 'peak' ? 0 : 8, height: tone === 'peak' ? 22 : 6, rx: 3, class: tone }, tip(label));
    const tick = (run) => h('line', { x1: at(share(run.at)), x2: at(share(run.at)), y1: 4, y2: 18, class: run.reason === 'peak' ? 'for-peak' : 'run' }, tip(`${spaced(run.reason)}: ${clock(run.at)}`));
    // So many runs would be one smear.
    const isDense = has_more || runs.length > 90;
    return h('div', { class: 'lane', 'data-key': name },
      h('a', { href: `#/jobs/${encodeURIComponent(name)}` }, name),
      h('svg', { height: 22, role: 'img', 'aria-label': `${name}: ${has_more ? 'over ' : ''}${runs.length} runs and ${peaks.length} peaks` },
        peaks.map((peak) => band(share(peak.begins), share(peak.ends), 'peak', `peak: ${clock(peak.begins)} to ${clock(peak.ends)}`)),
        isDense && band(share(runs[0].at), has_more ? 1 : share(runs.at(-1).at), 'dense', 'too many runs to show each'),
        runs.filter((run) => !isDense || run.reason === 'peak').map(tick)));
  };
  const legend = [['run', 'run'], ['dense', 'many runs'], ['for-peak', 'run for a peak'], ['peak', 'peak']];
  return h('div', { class: 'timeline' },
    lanes.map(lane),
    h('div', { class: 'lane' }, h('span'), axis(['now', `+${span(reach / 2)}`, `+${span(reach)}`])),
    h('p', { class: 'legend' }, legend.map(([tone, label]) => h('span', null, h('i', { class: tone }), label))));
}

export const REACHES = { '10m': 600_000, '1h': 3_600_000, '6h': 21_600_000, '24h': 86_400_000, '7d': 604_800_000 };

export const reaches = (chosen) =>
  h('div', { class: 'choice', role: 'group', 'aria-label': 'How far ahead' },
    Object.keys(REACHES).map((reach) => h('button', { 'data-action': 'reach', 'data-name': reach, 'aria-pressed': String(reach === chosen) }, reach)));
