// Explaining a key, and purging. A purge can be sent only as it was just tried in a dry run.

import { get, post } from './api.js';
import { code, facts, h, show, soft } from './dom.js';
import { plural, span, when } from './words.js';

const COMPARISONS = {
  same: 'The cache has what the source calls for.',
  different: 'The cache differs from the source.',
  missing: 'The source has a row, and the cache has no key.',
  no_row: 'The source has no row for it.',
};

const [explaining, purging] = ['#explain', '#purge'].map((id) => document.querySelector(`${id} form`));
const resultOf = (form) => form.querySelector('.result');

/** Each change of a form begins a turn, and an answer to an earlier one is dropped. */
let turn = 0;

async function answer(form, ask, describe) {
  const own = ++turn;
  show(resultOf(form), soft('Asking…'));
  const outcome = await ask().then((value) => () => describe(value), (error) => () => h('p', { class: 'bad' }, error.message));
  if (own === turn) show(resultOf(form), outcome());
}

function open(form) {
  turn += 1;
  show(resultOf(form));
  form.closest('dialog').showModal();
}

export const explain = () => open(explaining);

explaining.addEventListener('submit', (event) => {
  event.preventDefault();
  answer(explaining, () => get(`explain/${encodeURIComponent(explaining.key.value)}`), (it) => [
    facts([
      ['Key', code(it.key)],
      ['Job', it.job ?? 'none'],
      ['In the cache', !it.exists && it.job && it.key.includes('://') && it.error ? null : !it.exists ? 'no' : it.ttl_ms === null ? 'yes, and never expires' : `yes, for ${span(it.ttl_ms)} more`],
      ['Next refresh', it.next_refresh && when(it.next_refresh)],
      ['Last purge', it.last_purge && when(it.last_purge.at)],
    ]),
    h('p', { class: it.matches ? 'good' : 'warn' }, COMPARISONS[it.comparison] ?? it.error),
  ]);
});

/** The request of the last dry run, while the form still says the same. */
let tried = null;

function allow(request) {
  tried = request;
  purging.go.disabled = !request;
}

/** Opens the dialog, for a `job` if there is one. */
export function purge(job) {
  purging.reset();
  allow(null);
  if (job) [purging.selector.value, purging.words.value] = ['job', job];
  open(purging);
}

purging.addEventListener('input', () => {
  turn += 1;
  allow(null);
  show(resultOf(purging));
});

purging.addEventListener('submit', (event) => {
  event.preventDefault();
  const [selector, words] = [purging.selector.value, purging.words.value.split('\n').filter(Boolean)];
  const request = { [selector]: ['prefix', 'job'].includes(selector) ? words.join('\n') : words, mode: purging.refresh.checked ? 'refresh' : 'delete' };
  allow(null);
  answer(purging, () => post('purge', { ...request, dry_run: true }), (receipt) => {
    allow(request);
    return [
      h('p', null, h('strong', null, `This would purge ${plural(receipt.removed, 'key')}.`)),
      h('ul', { class: 'sample' }, receipt.sample.map((key) => h('li', null, code(key)))),
      receipt.note && h('p', { class: 'warn' }, receipt.note),
    ];
  });
});

purging.go.addEventListener('click', () => {
  const request = tried;
  purging.querySelector('[data-action=close]').focus();
  allow(null);
  answer(purging, () => post('purge', request), ({ removed, pending, error }) =>
    pending
      ? h('p', { class: 'warn' }, `Logged, and still pending for ${pending.join(', ')}: ${error}. The daemon goes on with it.`)
      : h('p', { class: 'good' }, request.mode === 'refresh' ? 'Refreshed: no older value is left.' : `Purged ${plural(removed, 'key')}.`));
});
