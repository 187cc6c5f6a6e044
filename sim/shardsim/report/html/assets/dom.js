// Makes elements. Text gets into the page only through here, and only as text nodes and attributes.

const UNPRINTABLE = /[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/g;

/** As on the terminal, each byte of a control character or a direction override is \xNN. */
function printable(text) {
  const spell = (byte) => `\\x${byte.toString(16).padStart(2, '0')}`;
  return String(text).replace(UNPRINTABLE, (c) => [...new TextEncoder().encode(c)].map(spell).join(''));
}

function printableLines(text) {
  return document.createTextNode(text.split('\n').map(printable).join('\n'));
}

function nodesOf(children) {
  const isShown = (child) => child !== null && child !== undefined && child !== false && child !== '';
  return children.flat(Infinity).filter(isShown).map((c) => (c instanceof Node ? c : printable(c)));
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of nodesOf(children)) node.append(child);
  return node;
}

function configure(node, classes, children) {
  const hasProperties = children[0]?.constructor === Object;
  const { style = {}, tip, class: more = {}, ...attributes } = hasProperties ? children.shift() : {};
  node.classList.add(...classes, ...Object.keys(more).filter((name) => more[name]));
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith('on')) node.addEventListener(name.slice(2), value);
    else if (value !== undefined) node.setAttribute(name, printable(value));
  }
  if (tip) setTip(node, tip);
  return fill(node, children);
}

/** el('div.card.wide', {properties}, children...), where the properties may be left out. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split('.');
  return configure(document.createElement(tag), classes, children);
}

function svg(selector, ...children) {
  const [tag, ...classes] = selector.split('.');
  return configure(document.createElementNS('http://www.w3.org/2000/svg', tag), classes, children);
}

/** A drawing that stretches over its parent. Labels are HTML, so they never stretch with it. */
function stretched(width, height, ...children) {
  const viewBox = `0 0 ${width} ${height}`;
  return svg('svg.stretched', { viewBox, preserveAspectRatio: 'none', 'aria-hidden': true }, children);
}

const share = (part, whole) => `${(100 * Number(part)) / (Number(whole) || 1)}%`;

/** Red is kept for findings. */
const HUES = [252, 168, 88, 308, 212, 135, 58, 282];
const hueOf = (number) => HUES[Math.abs(number) % HUES.length];

const button = (label, onclick, properties = {}) =>
  el('button', { type: 'button', onclick, ...properties }, label);

/** A disclosure whose body is made when it is first opened. */
function disclosure(selector, summary, makeBody, isOpen = false) {
  const details = el(selector, el('summary', summary));
  details.reveal = () => {
    if (details.children.length === 1) details.append(...nodesOf([makeBody()]));
    details.open = true;
  };
  details.addEventListener('toggle', () => details.open && details.reveal());
  if (isOpen) details.reveal();
  return details;
}

/** Puts the first items into `list`, and returns a button that adds as many again. */
function paged(list, items, pageSize, noun, make) {
  let shown = 0;
  const more = button('', addPage, { class: { more: true } });
  function addPage() {
    list.append(...items.slice(shown, shown + pageSize).map(make));
    shown += pageSize;
    more.hidden = shown >= items.length;
    fill(more, `Show more (${counted(items.length - shown, noun)} left)`);
  }
  fill(list);
  addPage();
  return more;
}

function jumpTo(node) {
  if (!node) return;
  if (!node.hasAttribute('tabindex')) node.tabIndex = -1;
  node.scrollIntoView({ block: 'start' });
  node.focus({ preventScroll: true });
}
