// Signing in, keeping the page up to date, and what the buttons do.

import { follow, get, now, pathOf, post, token } from './api.js';
import { explain, purge } from './dialogs.js';
import { h, show } from './dom.js';
import { jobPage } from './job.js';
import { PAGE, forTimeline, overview } from './overview.js';
import { standing } from './words.js';

const KEPT_EVENTS = 50;
const $ = (selector) => document.querySelector(selector);

const state = { filter: '', shown: PAGE, reach: '1h', events: [], mayAct: false };
/** Ends all that goes on for the one who is signed in. */
let session = null;
/** The page that is shown, with what has been loaded for it. Each move makes a new one. */
let page = null;

async function signIn(typed) {
  token.set(typed);
  try {
    state.mayAct = (await get('token')).role === 'admin';
  } catch (error) {
    // A token with signs that no header can hold never leaves the browser.
    if (error.status === 401 || /[^\x21-\x7e]/.test(typed)) return signOut('That token is not the daemon’s.');
    showOutage(error);
    return setTimeout(() => token.get() === typed && !session && signIn(typed), 2000);
  }
  session?.abort();
  session = new AbortController();
  [$('#sign-in').hidden, $('#tools').hidden, $('#purge-any').hidden] = [true, false, !state.mayAct];
  follow(session.signal, (event) => (state.events = [event, ...state.events.slice(0, KEPT_EVENTS - 1)]));
  move();
}

function signOut(why = '') {
  session?.abort();
  [session, page, state.events] = [null, null, []];
  token.set(null);
  show($('#view'));
  showOutage(null);
  document.title = 'preheat';
  document.querySelectorAll('dialog').forEach((dialog) => dialog.close());
  [$('#sign-in').hidden, $('#tools').hidden, $('#sign-in [role=alert]').textContent] = [false, true, why];
  $('#sign-in').reset();
  $('#sign-in').token.focus();
}

function showOutage(error) {
  $('#outage').hidden = !error;
  $('#view').classList.toggle('outdated', Boolean(error));
  const age = page?.data ? ` What you see is from ${new Date(page.data.at).toLocaleTimeString()}.` : '';
  const text = !error ? '' : `${error.status ? error.message : 'The daemon does not answer'}.${age}`;
  if ($('#outage').textContent !== text) $('#outage').textContent = text;
}

const decoded = (text) => new URLSearchParams(`=${text.replaceAll('+', '%2B')}`).get('');

function move() {
  const given = /^#token=(.+)/.exec(location.hash);
  if (given) {
    history.replaceState(null, '', '#/');
    return signIn(decoded(given[1]));
  }
  if (!session) return token.get() ? signIn(token.get()) : signOut();
  const name = /^#\/jobs\/(.+)/.exec(location.hash);
  const hadOne = page !== null;
  page = { name: name && decoded(name[1]), data: null, slowAt: 0 };
  show($('#view'));
  if (hadOne) $('#view').focus();
  scrollTo(0, 0);
  poll(page);
}

/** Each second, or more rarely where the answers are large. */
async function poll(own) {
  while (page === own) {
    const began = performance.now();
    if (!document.hidden) await load(own);
    await new Promise((resume) => setTimeout(resume, Math.min(5000, Math.max(1000, 10 * (performance.now() - began)))));
  }
}

async function load(own) {
  try {
    const path = own.name && pathOf('jobs', own.name);
    const [sources, caches, first, runs] = await Promise.all(['sources', 'caches', ...(path ? [path, `${path}/runs`] : ['jobs'])].map(get));
    own.data = { ...own.data, sources, caches, at: now(), ...(path ? { job: first, runs } : { jobs: inOrder(first, own.data?.jobs) }) };
    if (page !== own) return;
    showOutage(null);
    draw();
    // A run that has ended has renewed the keys.
    const lastRun = own.data.job?.last_run?.started_at;
    if (now() - own.slowAt > (lastRun === own.lastRun ? 15_000 : 4000)) loadSlowParts(Object.assign(own, { lastRun }));
  } catch (error) {
    if (page !== own) return;
    if (error.status === 401) return signOut('The token is no longer valid.');
    if (error.status !== 404) return showOutage(error);
    show($('#view'), h('p', { class: 'card' }, `There is no job ${own.name}. `, h('a', { href: '#/' }, 'See all jobs.')));
  }
}

/** The worst come first. But no row moves while someone may be about to press a button of it. */
function inOrder(jobs, before) {
  const isInUse = $('[data-key=Jobs] table')?.matches(matchMedia('(hover: hover)').matches ? ':hover, :has(:focus-visible)' : ':has(:focus-visible)');
  const places = new Map(before?.map((job, place) => [job.name, place]));
  const rank = isInUse ? (job) => places.get(job.name) ?? places.size : standing;
  return jobs.sort((a, b) => rank(a) - rank(b));
}

async function loadSlowParts(own) {
  if (!own?.data) return;
  const asked = (own.slowAt = now());
  const { job } = own.data;
  const lane = async ({ name }) => ({ name, ...(await get(`${pathOf('jobs', name)}/schedule?for=${state.reach}`)) });
  const keep = (part) => (value) => own.slowAt === asked && Object.assign(own.data, { [part]: value }) && draw();
  if (job?.state === 'orphaned') return;
  Promise.all((job ? [job] : forTimeline({ ...state, ...own.data })).map(lane)).then(keep('lanes'), () => {});
  if (job && !own.isSampling) {
    own.isSampling = true;
    const sample = await get(`${pathOf('jobs', job.name)}/expiries`).catch((error) => ({ error: error.message }));
    [own.isSampling, own.data.expiries] = [false, { ...sample, at: now() }];
    draw();
  }
}

function draw() {
  if (!page?.data) return;
  show($('#view'), (page.name ? jobPage : overview)({ ...state, ...page.data }));
  const ailing = page.data.jobs?.filter((job) => !job.healthy).length;
  document.title = page.name ? `${page.name} · preheat` : ailing ? `(${ailing}) preheat` : 'preheat';
}

let toastTimer;

async function control(kind, name, action, done) {
  const outcome = await post(`${pathOf(kind, name)}/${action}`).then(() => `${name} ${done}.`, (error) => error.message);
  $('#toast').textContent = outcome;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($('#toast').textContent = ''), 6000);
  if (page) load(Object.assign(page, { slowAt: 0 }));
}

function choose(change) {
  Object.assign(state, change);
  draw();
  loadSlowParts(page);
}

const ACTIONS = {
  explain,
  purge,
  run: (name) => control('jobs', name, 'run', 'runs next'),
  force: (name) => confirm(`Remove the ${page.data.job.last_run.held.toLocaleString('en')} held keys of ${name}?`) && control('jobs', name, 'run?force=true', 'runs next, and removes them'),
  cancel: (name) => control('jobs', name, 'cancel', 'is being cancelled'),
  pause: (name) => control('jobs', name, 'pause', 'is paused'),
  resume: (name) => control('jobs', name, 'resume', 'is resumed'),
  'pause-source': (name) => control('sources', name, 'pause', 'is paused'),
  'resume-source': (name) => control('sources', name, 'resume', 'is resumed'),
  reach: (reach) => choose({ reach }),
  more: () => choose({ shown: state.shown + 4 * PAGE }),
  close: (_, button) => button.closest('dialog').close(),
  'sign-out': () => signOut(),
};

addEventListener('click', ({ target }) => {
  const button = target.closest('[data-action]');
  if (button) ACTIONS[button.dataset.action](button.dataset.name, button);
});
$('#view').addEventListener('input', ({ target }) => choose({ filter: target.value, shown: PAGE }));
$('#sign-in').addEventListener('submit', (event) => {
  event.preventDefault();
  signIn(event.target.token.value.trim());
});
addEventListener('hashchange', move);
move();
