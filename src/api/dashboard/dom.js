// Building and updating the page. Text only ever becomes text nodes and attribute values.

const DRAWN = new Set(['svg', 'rect', 'line', 'text', 'circle', 'title']);

/** An element. Attributes and children that are null, undefined or false are left out. */
export function h(tag, attributes, ...children) {
  const element = DRAWN.has(tag) ? document.createElementNS('http://www.w3.org/2000/svg', tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (isThere(value)) element.setAttribute(name, value === true ? '' : value);
  }
  element.append(...children.flat(Infinity).filter(isThere));
  return element;
}

const isThere = (value) => value !== null && value !== undefined && value !== false;

/** Makes `parent` hold the like of `children`. What is the same stays, with its focus and selection. */
export function show(parent, ...children) {
  merge(parent, h('div', null, children));
}

function merge(old, wanted) {
  const keyOf = (node) => node.getAttribute?.('data-key') ?? null;
  const children = [...wanted.childNodes];
  const keys = new Set(children.map(keyOf));
  for (const node of [...old.childNodes]) if (keyOf(node) !== null && !keys.has(keyOf(node))) node.remove();
  const byKey = new Map([...old.childNodes].map((node) => [keyOf(node), node]));
  children.forEach((child, index) => {
    const there = old.childNodes[index] ?? null;
    const match = keyOf(child) === null ? there : byKey.get(keyOf(child));
    if (match?.nodeName !== child.nodeName || keyOf(match) !== keyOf(child)) return old.insertBefore(child, there);
    if (match !== there) old.insertBefore(match, there);
    if (child.nodeType === Node.TEXT_NODE) {
      if (match.data !== child.data) match.data = child.data;
      return;
    }
    for (const { name } of [...match.attributes]) if (!child.hasAttribute(name)) match.removeAttribute(name);
    for (const { name, value } of child.attributes) if (match.getAttribute(name) !== value) match.setAttribute(name, value);
    merge(match, child);
  });
  while (old.childNodes.length > children.length) old.lastChild.remove();
}

export const card = (title, tools, ...content) =>
  h('section', { class: 'card', 'data-key': title, 'aria-label': title }, h('div', { class: 'head' }, h('h2', null, title), tools), content);

/** Pairs of a term and its value, less those without one. */
export const facts = (pairs) =>
  h('dl', null, pairs.filter(([, value]) => isThere(value)).map(([term, value]) => h('div', null, h('dt', null, term), h('dd', null, value))));

/** On a phone each row is a block, and each cell has its column's name. */
export const table = (heads, rows) =>
  h('table', null,
    h('thead', null, h('tr', null, heads.map((head) => h('th', { scope: 'col' }, head)))),
    h('tbody', null, rows.map(([key, ...cells]) => h('tr', { 'data-key': key }, cells.map((cell, at) => h('td', { 'data-head': heads[at] }, cell))))));

export const badge = (tone, text) => h('span', { class: `badge ${tone}` }, text);
export const soft = (...text) => h('span', { class: 'soft' }, text);
export const code = (text) => h('code', null, text);
